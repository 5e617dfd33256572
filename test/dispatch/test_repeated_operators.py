"""A call that repeats an earlier one's nodes gives what tracing it would."""

import contextlib
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import assert_close, assert_equal, compilations, counter, executions, pending_hlo
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_xla_triton import _tensors
from torch_xla_triton.nodes import as_node
from torch_xla_triton.ops import flash_attention
from torch_xla_triton.xla import graphs

# The first call is traced, the second is watched, and the others are repeated.
ROUNDS = 4


def repeats():
    return counter("TritonRepeatedOperators")


def random(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 4).to(dtype)


def check(function, *makers, **tolerances):
    """On new values in each round: the CPU's results and strides, and always the same graph."""
    hashes = set()
    for _ in range(ROUNDS):
        inputs = [make() for make in makers]
        before = repeats()
        ours = tree_leaves(function(*(each.to("xla") for each in inputs)))
        was_repeated = repeats() > before
        hashes.add(graphs.hash_of(ours))
        for our, their in zip(ours, tree_leaves(function(*inputs)), strict=True):
            assert (our.dtype, our.stride()) == (their.dtype, their.stride())
            assert_close(our, their, equal_nan=True, **tolerances)
    assert len(hashes) == 1
    assert was_repeated


def matrix(dtype=torch.float32):
    return lambda: random(4, 4, dtype=dtype)


FUNCTIONS = {
    "arithmetic": lambda x, y: (x * y - x) / y,
    "numbers": lambda x, y: (x * 2.5 + 0.125) ** 2 - y / 3,
    "numbers in double precision": lambda x, y: x.masked_fill(y > 0.5, -1e9),
    "number of the host": lambda x, y: x * torch.tensor(1.5) + y,
    "product": lambda x, y: F.linear(x, y, y[0]),
    "reductions": lambda x, y: (x.sum(0), y.mean(-1, keepdim=True), x.amax(1), y.sum()),
    "two results": lambda x, y: torch.var_mean(x + y, 1),
    "casts": lambda x, y: (x.bfloat16() * y.bfloat16()).float().long(),
    "views": lambda x, y: x.t()[1:3].unsqueeze(0).expand(2, 2, 4) + y[2],
    "lists": lambda x, y: (torch.cat([x, y, x], 1), torch.stack([y, x])),
    "in place": lambda x, y: x.clone().mul_(y).add_(3).relu_(),
    "write through a view": lambda x, y: (z := x * 1, z[1:3].copy_(y[:2]), z.t().mul_(y))[0],
    "clone": lambda x, y: (x + y).t().clone(),
    "layers in Python": lambda x, y: (F.gelu(x), F.elu(y), x.softmax(0), x % y, x // y),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_repeated_call_gives_the_same_graph_and_the_right_values(name, mode):
    with mode():
        check(FUNCTIONS[name], matrix(), matrix(), rtol=1e-4, atol=1e-4)


def test_each_number_has_its_own_trace():
    for number in (2, 2.0, 2.5, -2.5, True, 0.0, -0.0, 1 << 40):
        check(lambda x, n=number: (x * n, (x * n).signbit()), matrix())
        # Integers that the host knows would not be repeated.
        check(lambda x, n=number: x.long() * n, matrix())


def test_a_comparison_with_a_number_is_repeated():
    for number in (0.5, -0.5, 3):
        check(lambda x, n=number: x > n, matrix())


def test_a_number_on_the_host_may_change_in_place():
    number, x = torch.tensor(2.5), random(4)
    for step in range(3 * ROUNDS):
        number.fill_(2.5 + step // ROUNDS % 2)
        assert_close(x.to("xla") * number, x * number)


def test_each_dtype_and_shape_has_its_own_trace():
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.float16):
        for shape in ((4, 4), (4, 1), (4,), (), (2, 4, 4)):
            check(torch.add, matrix(), lambda s=shape, d=dtype: random(*s, dtype=d))


def test_each_layout_has_its_own_trace():
    for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2), (0, 2, 1)):
        check(lambda x, o=order: x.permute(o).sin() * 3, lambda: random(3, 3, 3))


def test_each_position_has_its_own_trace():
    for start in (0, 1):
        check(lambda x, s=start: x[s : s + 2] + x[:, s, None][:2], matrix())


def test_repeated_results_do_not_share_their_memory():
    x = random(3, 4)
    on_xla = x.to("xla")
    results = [on_xla.t() * 2 for _ in range(2 * ROUNDS)]
    for index, result in enumerate(results):
        result[0].add_(index)
    assert len({result.data_ptr() for result in results}) == len(results)
    for index, result in enumerate(results):
        assert_close(result[0], x.t()[0] * 2 + index)
        assert_close(result[1:], x.t()[1:] * 2)


def test_an_empty_view_that_grows_leaves_others_empty():
    x = random(3, 4)
    for _ in range(ROUNDS):
        out = torch.zeros(32, device="xla")[:0]
        assert out.shape == (0,)
        torch.ops.aten.glu.out(x.to("xla").t(), 0, out=out)
        assert_close(out, F.glu(x.t(), 0))


def test_operands_that_were_one_may_then_differ():
    check(lambda x: x * x - x.clone(), matrix())
    check(lambda x, y: x * y - y.clone(), matrix(), matrix())
    check(lambda x, y: torch.where(x > 0, y, y), matrix(), matrix())
    check(lambda x, y: torch.where(x > 0, x, y), matrix(), matrix())


def test_the_default_dtype_counts():
    check(lambda x: x.long().sin(), matrix())
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda x: x.long().sin(), matrix())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("full_precision")
def test_the_precision_of_products_counts():
    x = random(4, 4).to("xla")

    def program():
        return [graphs.hash_of([x @ x]) for _ in range(ROUNDS)]

    exact = program()
    torch.set_float32_matmul_precision("high")
    quick = program()
    torch.set_float32_matmul_precision("highest")
    assert len(set(exact + program())) == len(set(quick)) == 1
    assert exact[0] != quick[0]


def test_determinism_marks_repeated_nodes():
    x = random(4, 4).to("xla")
    usual = {graphs.hash_of([x.t().sum(0)]) for _ in range(ROUNDS)}
    torch.use_deterministic_algorithms(True)
    try:
        marked = {graphs.hash_of([x.t().contiguous()]) for _ in range(ROUNDS)}
        summed = {graphs.hash_of([x.t().sum(0)]) for _ in range(ROUNDS)}
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(usual) == len(marked) == len(summed) == 1
    assert usual != summed
    assert graphs.hash_of([x.t().contiguous()]) not in marked


def test_a_node_gets_numbers_as_constants():
    x = random(4).to("xla")
    uploaded = {pending_hlo(x * 2.5).count("constant(2.5)") for _ in range(ROUNDS)}
    with graphs.numbers_as_constants():
        built_in = {pending_hlo(x * 2.5).count("constant(2.5)") for _ in range(ROUNDS)}
    assert (uploaded, built_in) == ({0}, {1})


def test_indices_of_another_xla_type_have_their_own_trace():
    """Pooling gives its int64 indices in 32 bits."""
    for _ in range(ROUNDS):
        x = random(1, 1, 8)
        for function in (
            lambda x: F.max_pool1d(x, 2, return_indices=True)[1] - 9,
            lambda x: x[..., :4].long() - 9,
        ):
            assert_equal(function(x.to("xla")), function(x))


def test_running_statistics_are_updated_each_time():
    theirs, ours = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4).to("xla")
    for _ in range(ROUNDS + 1):
        x = random(8, 4)
        assert_close(ours(x.to("xla")), theirs(x), rtol=1e-4, atol=1e-5)
        assert_close(ours.running_var, theirs.running_var)


def test_a_copy_to_the_host_derives_no_view(clean_graph):
    x = random(ROUNDS, 4)
    on_xla, before = x.to("xla"), executions()
    for row in range(ROUNDS):
        assert_equal(on_xla[row].cpu(), x[row])
    assert executions() == before


def test_random_operators_draw_anew():
    x = torch.ones(256, device="xla")
    draws = [F.dropout(x, 0.5).cpu() for _ in range(ROUNDS + 2)]
    assert len({tuple(draw.tolist()) for draw in draws}) == len(draws)


def test_known_values_stay_known(clean_graph):
    before = executions()
    for _ in range(ROUNDS):
        labels = torch.randint(5, (4, 4))
        assert (labels.to("xla").t() * 2 + 1).sum().item() == (labels * 2 + 1).sum()
    assert executions() == before


def test_errors_are_raised_each_time():
    x = random(4, 4).to("xla")
    for _ in range(ROUNDS):
        assert_close(x + x, 2 * x.cpu())
        with pytest.raises(RuntimeError, match="must match"):
            x + x[:, :3]
        assert_close(x.clone().add_(x[0]), x.cpu() + x.cpu()[0])
        with pytest.raises(RuntimeError, match="broadcast"):
            x[0].clone().add_(x)
        with pytest.raises(RuntimeError, match="cast"):
            x.long().add_(x[0])
        with pytest.raises(RuntimeError, match="invalid for input"):
            x.view(5, -1)


def test_a_mode_sees_a_call_that_has_a_trace():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    check(torch.mul, matrix(), matrix())
    seen, x, y = [], random(4, 4).to("xla"), random(4, 4).to("xla")
    with Noting():
        x * y
    assert seen == [torch.ops.aten.mul.Tensor]


def test_a_gradient_that_was_repeated_can_still_be_differentiated():
    def gradient(grad, x):
        return torch.ops.aten.silu_backward(grad, x)

    with torch.no_grad():
        check(gradient, matrix(), matrix(), rtol=1e-4, atol=1e-5)
        grad, x, tangent = (random(4, 4) for _ in range(3))
        for _ in range(ROUNDS):
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(grad.to("xla"), tangent.to("xla"))
                found = forward_ad.unpack_dual(gradient(dual, x.to("xla"))).tangent
            assert_close(found, gradient(tangent, x), rtol=1e-4, atol=1e-5)
    for _ in range(ROUNDS):
        leaf = grad.to("xla").requires_grad_()
        gradient(leaf, x.to("xla")).backward(tangent.to("xla"))
        assert_close(leaf.grad, gradient(tangent, x), rtol=1e-4, atol=1e-5)


def test_training_compiles_nothing_for_its_repeats(clean_graph):
    def layer():
        parts = torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.LayerNorm(8)
        return torch.nn.Sequential(*parts)

    models = [torch.nn.Sequential(layer(), layer(), layer()) for _ in range(2)]
    models[1].to("xla").load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), 0.05, foreach=False) for model in models]
    torch_xla.sync()
    counts = []
    for _ in range(ROUNDS + 1):
        batch = random(5, 8)
        for model, optimizer, device in zip(models, optimizers, ("cpu", "xla"), strict=True):
            output = model(batch.to(device))
            (output[:, :4] * output[:, 4:]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        del output
        torch_xla.sync()
        counts.append(compilations())
    assert len(set(counts)) == 1
    for theirs, ours in zip(*(model.parameters() for model in models), strict=True):
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_our_own_operators_are_repeated():
    for is_causal in (False, True):
        for _ in range(ROUNDS):
            *inputs, grad = (torch.randn(1, 2, 16, 16) for _ in range(4))
            theirs = [each.half().float().requires_grad_() for each in inputs]
            ours = [each.half().to("xla").requires_grad_() for each in inputs]
            expected = F.scaled_dot_product_attention(*theirs, is_causal=is_causal)
            expected.backward(grad)
            upstream, before = grad.half().to("xla"), repeats()
            output = flash_attention(*ours, is_causal=is_causal)
            output.backward(upstream)
            count = repeats() - before
            assert_close(output, expected, rtol=0, atol=1e-2)
            for our, their in zip(ours, theirs, strict=True):
                assert_close(our.grad, their.grad, rtol=0, atol=2e-2)
        assert count >= 2


def test_the_body_of_our_own_operator_is_left_out(monkeypatch):
    inputs = [torch.randn(1, 2, 16, 16).half().to("xla").requires_grad_() for _ in range(3)]
    expected, *_ = [flash_attention(*inputs) for _ in range(ROUNDS)]
    monkeypatch.delattr("torch_xla_triton.tensors.storage.on_wrappers")
    output = flash_attention(*inputs)
    monkeypatch.undo()
    assert_equal(output, expected)


def test_a_node_takes_new_operands_each_time():
    node = as_node(lambda x, y: (x - y, (x * y).long()))
    for step in range(ROUNDS):
        x, y = random(4), random(4)
        first = x.to("xla")
        second, y = (first, x) if step % 2 else (y.to("xla"), y)
        for ours, theirs in zip(node(first, second), (x - y, (x * y).long()), strict=True):
            assert_close(ours, theirs)


def test_eager_mode_runs_each_call(clean_graph):
    check(torch.mul, matrix(), matrix())
    x, y = random(4, 4), random(4, 4)
    with torch_xla.experimental.eager_mode_context(True):
        product = x.to("xla") * y.to("xla")
        assert torch_xla._XLAC._check_tensor_need_materialization([product]) == [False]
    assert_close(product, x * y)


def test_torch_xlas_count_of_graphs_sees_each_node(clean_graph):
    @torch_xla.compile(max_different_graphs=1)
    def step(x):
        return (x * x).sin()

    for _ in range(ROUNDS):
        x = random(4)
        assert_close(step(x.to("xla")), (x * x).sin())
    with pytest.raises(RuntimeError, match="different graphs"):
        step(random(5).to("xla"))


def test_copies_outlive_their_trace_and_their_thread():
    x, results = random(4, 4), []
    thread = threading.Thread(
        target=lambda: results.extend(x.to("xla").t().flip(0) * 2.5 for _ in range(ROUNDS))
    )
    thread.start()
    thread.join()
    _tensors.forget_repeats()
    gc.collect()
    for result in results:
        assert_close(result, x.t().flip(0) * 2.5)


def test_more_numbers_than_torch_xla_keeps():
    x = random(4)
    hashes = set()
    for _ in range(ROUNDS):
        total, expected = x.to("xla"), x
        for number in (*range(2, 200), 2, 199):
            total, expected = total + float(number), expected + float(number)
        hashes.add(graphs.hash_of([total]))
        assert_close(total, expected)
    assert len(hashes) == 1
