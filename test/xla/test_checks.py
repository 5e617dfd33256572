"""When a failed check raises, and what it spoils. See Note [Checks]."""

import concurrent.futures
import inspect

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from failures import no_failure_is_left, raising  # noqa: F401
from support import affine, assert_close, over, xla
from torch.nn import functional as F
from torch_xla.core import xla_builder
from torch_xla.experimental.scan import scan

import torch_xla_triton
from torch_xla_triton.nodes import Node, loops
from torch_xla_triton.xla import checks, xlac

SEVEN = "index 7 is out of bounds for dimension 0 with size 4"


@pytest.fixture
def table(clean_graph):
    return torch.randn(4)


def test_only_what_follows_is_spoiled_and_stays_so(table):
    x = xla(table)
    bad, other_bad, good = x[xla([7])], x[xla([9, 0])], x[xla([3])] * 2
    torch_xla.sync()
    later, also_good = torch.empty_like(bad), x + good
    over(affine, bad, bad, later, 2.0, 1.0)
    assert_close(also_good, table + table[3] * 2)
    for tensor in (bad, later, bad, bad.sum() + good):
        with raising(SEVEN):
            tensor.cpu()
    with raising("index 9"):
        other_bad[1].item()
    bad.copy_(good)
    assert_close(bad, table[3:] * 2)


def test_the_error_names_the_line_and_another_line_compiles_nothing(table):
    x = xla(table)
    x[xla([[0]])].cpu()
    before = metrics.counter_value("UncachedCompile"), xlac.graphs_run()
    bad, line = x[xla([[7]])], inspect.currentframe().f_lineno
    with raising(f"called at {__file__}:{line}"):
        bad.cpu()
    assert (metrics.counter_value("UncachedCompile"), xlac.graphs_run() - 1) == before


def test_a_wait_raises_once(table):
    bad = xla(table)[xla([7])]
    torch_xla.sync()
    with raising(SEVEN):
        xm.wait_device_ops()
    xm.wait_device_ops()
    del bad


def test_another_thread_gets_the_error_only_from_the_tensor(table):
    x = xla(table)
    bad = x[xla([7])]
    torch_xla.sync()

    def work():
        assert_close(x * 2, table * 2)
        torch_xla.sync(wait=True)
        with raising(SEVEN):
            bad.cpu()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def training_step(wrap=lambda step: step):
    model = torch.nn.Linear(3, 4).to("xla")
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), xla(torch.randn(2, 3))

    def step(targets):
        loss = F.cross_entropy(model(x), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, wrap(step)


@pytest.mark.parametrize("wrap", [lambda step: step, torch_xla_triton.replay], ids=["", "replay"])
def test_the_last_checkpoint_survives_and_training_goes_on_from_it(wrap, tmp_path, clean_graph):
    (model, step), file = training_step(wrap), tmp_path / "model.pt"
    for _ in range(4):
        step(xla([1, 2]))
    torch.save(model.state_dict(), file)
    saved = file.read_bytes()
    step(xla([1, 255]))
    for save in (torch.save, xm.save, torch.save):
        with raising("cross_entropy: target 255 is out of bounds for 4 classes"):
            save(model.state_dict(), file)
    assert file.read_bytes() == saved
    model.load_state_dict(torch.load(file))
    assert step(xla([1, 2])).item() > 0


@pytest.mark.parametrize("syncs", [True, False])
def test_a_loop_that_reads_nothing_stops(syncs, clean_graph):
    _, step = training_step()
    with raising("target 255"):
        for i in range(100):
            step(xla([1, 2 if i else 255]))
            if syncs:
                torch_xla.sync()
            xlac.wait_for_device()  # Unlike the public one, it raises nothing.


def test_an_assertion_raises_at_the_next_read(table):
    x, before = xla(table), xlac.graphs_run()
    torch._assert_async(x.abs().sum() > 0)
    assert_close(x * 2, table * 2)
    torch._assert_async(x.abs().sum() < 0, 'a {text} with "quotes"')
    torch._assert_async(x[0])
    assert xlac.graphs_run() == before + 1
    with raising('_assert_async: a {text} with "quotes"'):
        x.cpu()
    assert_close(x, table)


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, torch_xla_triton.replay, lambda f: lambda x: loops.repeat(2, f, [x])],
    ids=["compile", "replay", "loop"],
)
def test_an_assertion_inside(wrap, fresh_compiler):
    def function(x):
        torch._assert_async((x > 0).all(), "not positive")
        return [x.abs()]

    wrapped, x = wrap(function), torch.rand(3) + 1
    for _ in range(4):
        assert_close(wrapped(xla(x))[0], x)
    with raising("not positive"):
        wrapped(xla(-x))[0].cpu()


@pytest.mark.parametrize(
    "wrap", [torch.compile, torch_xla_triton.replay], ids=["compile", "replay"]
)
def test_a_singular_matrix_inside(wrap, fresh_compiler):
    invert, good = wrap(lambda x: torch.linalg.inv(x)), torch.eye(2) + torch.rand(2, 2) / 4
    for _ in range(4):
        assert_close(invert(xla(good)), good.inverse())
    with raising("linalg.inv: .* singular"):
        invert(xla([[1.0, 2.0], [2.0, 4.0]])).cpu()


def test_sharing_a_spoiled_tensor_raises(table, on_gpu):
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    with raising(SEVEN):
        torch.from_dlpack(xla(table)[xla([7])])
    x = xla(table)
    shared = torch.from_dlpack(x)
    x += x[xla([7])]
    with raising(SEVEN):
        torch_xla.sync()
    torch_xla.sync()
    assert_close(shared, table)


def test_a_loop_reports_its_first_failure(table):
    x = xla(table)

    def walk(count):
        start = [xla([0]), xla([0.0]), xla([1.0])]
        return loops.repeat(count, lambda i, total, y: [i + 1, total + x[i], y * 2], start)

    assert_close(walk(4)[1], table.sum()[None])
    _, total, unrelated = walk(7)
    with raising("index 4 is"):
        total.cpu()
    assert unrelated.item() == 128


def test_torch_xlas_scan(table):
    def last(indices):
        return scan(lambda x, i: (x + x[i], x), xla(table), xla(indices))[0].cpu()

    assert_close(last([[0], [0]]), table + 3 * table[0])
    with raising(SEVEN):
        last([[7], [0]])


def test_an_assertion_in_torch_xlas_scan(clean_graph):
    def add(total, x):
        torch._assert_async((x > 0).all(), "not positive")
        return total + x, total

    assert scan(add, xla([0.0]), xla([[1.0], [2.0]]))[0].item() == 3
    with raising("not positive"):
        scan(add, xla([0.0]), xla([[-1.0], [2.0]]))[0].item()


def test_only_the_branch_that_runs_is_checked(table):
    x, index = xla(table), xla([7])
    node = Node("read", lambda x, i: [x[i]], [x, index], x.device)

    def choose(flag, *inputs):
        def read(both):
            given = [both.get_tuple_element(i) for i in node.sources]
            return xla_builder.Op.call(node.computation, given).get_tuple_element(0)

        return flag.mkconditional(
            inputs, lambda *given: read(xla_builder.Op.tuple(given)), lambda x, i: x.slice([0], [1])
        )

    def chosen(flag):
        tensors = [xla(flag), x, index]
        shapes = list(map(xla_builder.tensor_shape, tensors))
        computation = xla_builder.create_computation("choose", choose, shapes)
        return xlac.apply_computation(computation, ("pred", "f32", "s64"), tensors)[0].cpu()

    assert_close(chosen(False), table[:1])
    with raising(SEVEN):
        chosen(True)


def test_a_loss_beside_a_padded_graph(fresh_compiler):
    """Its small graph is computed on the host, or padded too."""
    double = torch.compile(lambda x: x * 2)
    for rows in (3, 5, 6, 7):
        x, targets = torch.randn(rows, 4), torch.randint(4, (rows,))
        loss = F.cross_entropy(double(xla(x)), xla(targets))
        assert_close(loss, F.cross_entropy(x * 2, targets))
    for read in (F.cross_entropy, lambda x, i: x.gather(1, i[:, None])):
        with raising("255 is out of bounds"):
            read(double(xla(torch.randn(9, 4))), xla([0] * 8 + [255])).cpu()


def test_eager_mode(table):
    with torch_xla.experimental.eager_mode_context(True), raising(SEVEN):
        (xla(table)[xla([7])] + 1).cpu()


def test_our_own_code_may_rely_on_clamping(table):
    with checks.off():
        assert_close(xla(table)[xla([7])], table[3:])
