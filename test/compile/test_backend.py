"""Plain `torch.compile` on XLA tensors, against the same program on the CPU."""

import copy
import warnings

import architectures
import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import triton
from support import affine, assert_close, assert_equal, compilations, counter, executions, over, xla
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("fresh_compiler", "full_precision")


def dynamo_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8, bias=False), nn.Linear(8, 3)
        self.norm, self.breaks = nn.BatchNorm1d(8), False

    def forward(self, x, labels):
        hidden = self.norm(self.first(x)).tanh()
        if self.breaks:
            torch._dynamo.graph_break()
        return F.cross_entropy(self.last(hidden), labels)


def train(model, forward, batch_sizes, after_step=lambda step: None):
    device, generator = model.last.weight.device, torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    losses = []
    for step, size in enumerate(batch_sizes):
        for _ in range(2):
            x, labels = torch.randn(size, 6, generator=generator), torch.arange(size) % 3
            loss = forward(x.to(device), labels.to(device))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        torch_xla.sync()
        losses.append(loss.item())
        after_step(step)
    return losses


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("options", [{}, {"backend": "xla_triton", "mode": "reduce-overhead"}])
def test_a_step_is_one_execution_and_only_the_first_compiles(breaks, options):
    reference = Net()
    model, counts = copy.deepcopy(reference).to("xla"), []
    model.breaks = breaks

    def count(step):
        counts.append((executions() - step, compilations(), counter("TritonNodeTracings")))

    losses = train(model, torch.compile(model, **options), [5] * 5, count)
    assert len(set(counts)) == 1
    assert losses == pytest.approx(train(reference, reference, [5] * 5), rel=1e-4)
    for actual, expected in zip(
        *(m.state_dict().values() for m in (model, reference)), strict=True
    ):
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_more_batch_shapes_than_dynamo_would_compile():
    reference, sizes, before = Net(), [*range(2, 13), 4], dynamo_graphs()
    model = copy.deepcopy(reference).to("xla")
    losses = train(model, torch.compile(model, fullgraph=True), sizes)
    assert losses == pytest.approx(train(reference, reference, sizes), rel=1e-3)
    assert dynamo_graphs() - before == 2


def test_eval_and_load_state_dict_take_effect():
    reference, other = Net(), Net()
    model = copy.deepcopy(reference).to("xla")
    compiled, inputs = torch.compile(model), (torch.randn(4, 6), torch.arange(4) % 3)
    for change in (lambda m: m, nn.Module.eval, lambda m: m.load_state_dict(other.state_dict())):
        change(model), change(reference)
        with torch.no_grad():
            assert_close(compiled(*map(xla, inputs)), reference(*inputs))
        torch_xla.sync()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_is_new_each_time_follows_the_seed_and_is_the_same_in_both_passes(checkpointed):
    def block(x):
        return (F.dropout(x, 0.5) + torch.rand_like(x).round() * 8) * x

    compiled = torch.compile(
        (lambda x: checkpoint(block, x, use_reentrant=False)) if checkpointed else block
    )
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        for _ in range(3):
            x = (torch.rand(64, device="xla") * 0 + 1).requires_grad_()
            y = compiled(x)
            y.sum().backward()
            lines = torch_xla._XLAC._get_xla_tensors_hlo([x.grad]).splitlines()
            assert any("opt-barrier" in line and "f32[" in line for line in lines) == checkpointed
            torch_xla.sync()
            assert_equal(x.grad, y + y % 8)
            runs.append(tuple(y.tolist()))
    assert runs[:3] == runs[3:] and len(set(runs)) == 3


@pytest.mark.parametrize(
    "activation",
    [lambda a, b: F.silu(a) * b, lambda a, b: a * (1 + (a + a**3).tanh())],
    ids=["gated", "written out"],
)
def test_activations_keep_only_what_their_gradient_cannot_work_out(activation):
    def block(x, gate, up, down):
        return activation(x @ gate, x @ up) @ down

    tensors = [torch.randn(shape).requires_grad_() for shape in ((5, 3), (3, 7), (3, 7), (7, 2))]
    moved, saved = [xla(tensor.detach()).requires_grad_() for tensor in tensors], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = torch.compile(block)(*moved)
    assert sum(tensor.numel() == 5 * 7 for tensor in saved) == 2
    output.square().sum().backward()
    block(*tensors).square().sum().backward()
    for i in (0, 1, 3):
        assert_close(moved[i].grad, tensors[i].grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("has_cuda", [False, True])
def test_constants_stay_on_the_device(monkeypatch, has_cuda):
    """With a GPU in sight, Dynamo builds them on XLA, and otherwise on the CPU."""
    monkeypatch.setattr(FakeTensorMode, "avoid_device_init", not has_cuda)
    compiled = torch.compile(lambda x: torch.tensor([2.0, 3.0], device=x.device).mul_(x))
    metrics.clear_counters()
    for x in torch.randn(2, 2):
        assert_close(compiled(xla(x)), x * torch.tensor([2, 3]))
    assert not metrics.executed_fallback_ops()


def test_global_pooling_of_channels_last():
    def pool(x):
        return F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1)

    x = torch.randn(2, 4, 5, 3)
    assert_close(torch.compile(pool)(xla(x)), pool(x))


def mutate(x, y):
    x[1:].mul_(2)
    y.t()[0] += x[:2]
    return x[:2], y + 1


FUNCTIONS = {
    "indices and a mask": lambda x, y: (x[x.argsort()], x[x > x.mean()]),
    "nothing to compute": lambda x, y: (x.detach(), y),
    "a detached result": lambda x, y: (x * 2).sum().detach(),
    "no input": lambda x, y: (
        torch.arange(3, device=x.device) + torch.tensor([4, 5, 6]).to(x.device)
    ),
    "only constants": lambda x, y: torch.zeros(3, device=x.device),
    "writes to inputs": mutate,
    "as_strided of a transposed result": lambda x, y: (y.t() * 2).as_strided((2, 2), (1, 2), 1),
    "an operator that needs the CPU": lambda x, y: (torch.special.airy_ai(x.exp()) * 2, y.sin()),
    "a result on the CPU": lambda x, y: ((x * 2).cpu() + 1, y + torch.ones(())),
    "a value read on the host": lambda x, y: x * 2 if y.sum() > 0 else x * 3,
    "cond": lambda x, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
    "while_loop": lambda x, y: torch.while_loop(
        lambda z: z.sum() < 9, lambda z: (z * 2,), (x.abs() + 1,)
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    compiled = torch.compile(FUNCTIONS[name])
    for _ in range(3):
        values = torch.randn(4), torch.randn(2, 3)
        moved = [value.to("xla") for value in values]
        actual = compiled(*moved)
        torch_xla.sync()
        torch.testing.assert_close(
            (actual, moved), (FUNCTIONS[name](*values), values), check_device=False
        )


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_numbers_and_sizes_that_depend_on_values():
    def function(x):
        positive = x[x > 0]
        return positive * len(positive), x * x.sum().item()

    compiled = torch.compile(function, fullgraph=True)
    for x in torch.randn(3, 9):
        torch.testing.assert_close(compiled(xla(x)), function(x), check_device=False)


def test_a_librarys_operator_is_called_every_time():
    shifts = iter(range(10))

    @torch.library.custom_op("backend_test::shifted", mutates_args=())
    def shifted(x: torch.Tensor) -> torch.Tensor:
        return x + next(shifts)

    shifted.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: shifted(x * 2) * 3, fullgraph=True)
    assert [compiled(xla([1.0])).item() for _ in range(3)] == [6, 9, 12]


def test_an_operators_nested_results_follow_its_inputs():
    def nested(x):
        return x + 1, [x * 2, x * 3]

    def function(x):
        first, (second, third) = torch.ops.backend_test.nested(x)
        return first + second * third

    torch.library.define("backend_test::nested", "(Tensor x) -> (Tensor, Tensor[])")
    torch.library.impl("backend_test::nested", "default", nested)
    compiled = torch.compile(function, fullgraph=True)
    for x in torch.randn(3, 4):
        assert_close(compiled(xla(x)), function(x))


@pytest.mark.parametrize("tuned", [False, True])
def test_changing_scalars_do_not_recompile(tuned):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (8, 16)], key=["n"])(affine)

    @torch.compile(fullgraph=True)
    def step(x, scale, shift):
        out = torch.empty_like(x)
        if tuned:
            kernel[lambda meta: (triton.cdiv(20, meta["BLOCK"]),)](x, out, scale, shift + 1, 20)
        else:
            over(affine, x, x, out, scale, shift + 1)
        return out * (scale + 4) + (shift + 20)

    x, counts = torch.randn(20), []
    for scale, shift in (0.5, 2), (0.25, 3), (1.5, 0), (-2.0, 15), (1.0, -7), (0.75, 9):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*first valid config")
            actual = step(xla(x), scale, shift)
        assert_close(actual, (x * scale + shift + 1) * (scale + 4) + shift + 20)
        counts.append((dynamo_graphs(), counter("TritonNodeTracings"), compilations()))
    assert counts[2:] == [counts[1]] * 4


@pytest.mark.parametrize("backend", ["inductor", "xla_triton"])
def test_cpu_tensors_still_go_to_inductor(monkeypatch, backend):
    compiled_by_inductor = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda module, *args, **kwargs: compiled_by_inductor.append(module) or module,
    )
    compiled, x = torch.compile(lambda x: x.sin() + 1, backend=backend), torch.randn(3)
    assert_close(compiled(xla(x)), compiled(x))
    assert len(compiled_by_inductor) == 1


@pytest.mark.parametrize(
    "name",
    [
        name if name == "gpt2" else pytest.param(name, marks=pytest.mark.sweep)
        for name in architectures.NAMES
    ],
)
def test_architectures(name):
    if name in architectures.TIMM:
        pytest.importorskip("timm")
    reference, inputs = architectures.build(name)
    model = architectures.on_xla(reference)
    if name == "qwen3_moe":  # Under a compiler, transformers has grouped experts in bfloat16 only.
        model.bfloat16()
    tolerance = 5e-2 if name == "qwen3_moe" else 2e-3
    architectures.assert_same_pass(reference, model, inputs, tolerance, torch.compile(model))
