"""Launches with torch_xla.compile, eager mode, scan, checkpointing, autocast and export."""

import io

import pytest
import torch
import torch.utils.checkpoint
import torch_xla
import torch_xla.utils.checkpoint
import triton
from integration_kernels import SQUARES, Square, double_into, elementwise, leaves, square_forward
from support import affine, assert_close, assert_equal, compilations, executions, over, xla
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.stablehlo import exported_program_to_stablehlo

from torch_xla_triton import triton_call

pytestmark = [
    pytest.mark.usefixtures("clean_graph"),
    pytest.mark.filterwarnings("ignore:.*first valid config"),
]


def call_square(x):
    return triton_call(x.contiguous(), kernel=square_forward, grid=1, out=x, n=x.numel(), BLOCK=64)


def assert_same_gradients(function, reference, *values):
    on_xla, on_cpu = leaves(*values), leaves(*values, device="cpu")
    result, expected = function(*on_xla), reference(*on_cpu)
    weight = torch.randn(expected.shape)
    result.backward(xla(weight))
    expected.backward(weight)
    assert_close(result, expected, rtol=1e-4, atol=1e-4)
    for actual, wanted in zip(on_xla, on_cpu, strict=True):
        assert_close(actual.grad, wanted.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("full_graph", [False, True])
def test_torch_xla_compile_makes_one_graph(full_graph):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
    tuned = triton.autotune(configs, key=["n"])(affine)

    @torch_xla.compile(full_graph=full_graph)
    def step(x, state):
        out = torch.empty_like(x)
        tuned[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](Square.apply(x), out, 3.0, 1.0, 40)
        over(affine, state, state, state, 2.0, 0.0)
        return out

    start = torch.randn(40)
    state = xla(start)
    for _ in range(3):
        x = torch.randn(40)
        before = compilations(), executions()
        out = step(xla(x), state)
        after = compilations(), executions()
        assert_close(out, 3 * x**2 + 1)
    assert after == (before[0], before[1] + 1)
    assert_close(state, 8 * start)


def test_eager_mode():
    x = torch.randn(4, 4)
    with torch_xla.experimental.eager_mode_context(True):
        on_xla = xla(x)
        double_into(on_xla[:2], on_xla[2:])
        assert torch_xla._XLAC._check_tensor_need_materialization([on_xla]) == [False]
        assert_close(on_xla, torch.cat([x[:2], 2 * x[:2]]))
        assert_same_gradients(Square.apply, torch.square, x)
        assert_close(torch_xla.compile(call_square)(xla(x)), x**2)
        assert_close(torch.compile(call_square, backend="openxla", fullgraph=True)(xla(x)), x**2)


def recurrence(square):
    def body(carry, x):
        carry = torch.tanh(square(carry) + x - carry)
        return carry, square(carry.t()) + carry.t()

    return body


def loop(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def flattened(results):
    return torch.cat([result.flatten() for result in results])


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_scan_with_gradients(square):
    assert_same_gradients(
        lambda *args: flattened(scan(recurrence(square), *args)),
        lambda *args: flattened(loop(recurrence(torch.square), *args)),
        torch.randn(2, 4),
        torch.randn(3, 2, 4),
    )


@pytest.mark.parametrize("square", [call_square, lambda x: elementwise(square_forward, x)])
def test_scan_without_gradients(square):
    carry, xs = torch.randn(2, 4), torch.randn(3, 2, 4)
    assert_close(
        flattened(scan(recurrence(square), xla(carry), xla(xs))),
        flattened(loop(recurrence(torch.square), carry, xs)),
    )


def test_scan_raises_for_a_gradient_through_triton_call():
    carry, xs = leaves(torch.randn(2, 4), torch.randn(3, 2, 4))
    with pytest.raises(RuntimeError, match="'square_forward' has no gradient"):
        scan(recurrence(call_square), carry, xs)[0].sum().backward()


def test_scan_refuses_a_write_to_its_input():
    def body(carry, x):
        double_into(x[:1], x[1:])
        return carry + x, carry * 1

    with pytest.raises(NotImplementedError, match="'double_2d': argument 'out' writes to an input"):
        scan(body, xla(torch.randn(2, 4)), xla(torch.randn(3, 2, 4)))


class Layer(torch.nn.Module):
    def __init__(self, square):
        super().__init__()
        self.square, self.scale = square, torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        return torch.tanh(self.square(x * self.scale)) + x


def test_scan_layers():
    def layers(square):
        torch.manual_seed(1)
        return torch.nn.Sequential(*(Layer(square) for _ in range(3)))

    model, reference = layers(lambda x: SQUARES["triton_op"](x)).to("xla"), layers(torch.square)
    assert_same_gradients(lambda x: scan_layers(model, x), reference, torch.randn(2, 8))
    assert_close(model[1].scale.grad, reference[1].scale.grad, rtol=1e-4, atol=1e-4)


def torch_checkpoint(**options):
    return lambda *args: torch.utils.checkpoint.checkpoint(
        *args, preserve_rng_state=False, **options
    )


CHECKPOINTS = {
    "torch_xla": torch_xla.utils.checkpoint.checkpoint,
    "reentrant": torch_checkpoint(use_reentrant=True),
    "not_reentrant": torch_checkpoint(use_reentrant=False),
    "compiled": torch.compile(
        torch_checkpoint(use_reentrant=False), backend="openxla", fullgraph=True
    ),
}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_gradient_checkpointing(checkpoint, monkeypatch):
    # With or without kernels, torch's own needs a module that torch_xla does not register.
    monkeypatch.setattr(torch, "xla", torch_xla, raising=False)

    def block(x, y):
        return SQUARES["triton_op"](Square.apply(x.sin()) * y)

    assert_same_gradients(
        lambda x, y: checkpoint(block, x, y),
        lambda x, y: (x.sin() ** 2 * y) ** 2,
        *torch.randn(2, 4, 6),
    )


AUTOCASTS = {
    "torch_bfloat16": (lambda: torch.autocast("xla", torch.bfloat16), torch.bfloat16),
    "torch_float16": (lambda: torch.autocast("xla", torch.float16), torch.float16),
    "amp_default": (lambda: torch_xla.amp.autocast(torch_xla.device()), torch.float16),
    "amp_bfloat16": (lambda: torch_xla.amp.autocast("xla", dtype=torch.bfloat16), torch.bfloat16),
    "amp_disabled": (lambda: torch_xla.amp.autocast("xla:0", enabled=False), torch.float32),
}


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [*((name, False) for name in AUTOCASTS), ("torch_float16", True), ("amp_bfloat16", True)],
)
def test_autocast(name, is_compiled):
    def model(x, weight):
        return Square.apply(x @ weight)

    autocast, dtype = AUTOCASTS[name]
    values = torch.randn(4, 8) / 2, torch.randn(8, 4) / 2
    (x, weight), on_cpu = leaves(*values), leaves(*values, device="cpu")
    with autocast():
        step = torch.compile(model, backend="openxla", fullgraph=True) if is_compiled else model
        result = step(x, weight)
    expected = (on_cpu[0] @ on_cpu[1]) ** 2
    result.sum().backward()
    expected.sum().backward()
    assert (result.dtype, weight.grad.dtype) == (dtype, torch.float32)
    assert_close(result, expected, rtol=5e-2, atol=5e-2)
    assert_close(weight.grad, on_cpu[1].grad, rtol=5e-2, atol=5e-2)
    assert not torch.is_autocast_enabled("xla")


@pytest.mark.parametrize("ask", ["backward", "grad"])
def test_gradient_through_triton_call_raises(ask):
    (x,) = leaves(torch.randn(8))
    loss = (x + call_square(x * 2)).sum()
    with pytest.raises(RuntimeError, match="'square_forward' has no gradient"):
        loss.backward() if ask == "backward" else torch.autograd.grad(loss, x)


def test_triton_call_on_detached_inputs_is_a_constant():
    values = torch.randn(8)
    (x,) = leaves(values)
    (x * call_square(x.detach())).sum().backward()
    assert_close(x.grad, values**2)


class Exported(torch.nn.Module):
    def __init__(self, square):
        super().__init__()
        self.square = square

    def forward(self, x):
        out = torch.zeros_like(x)
        double_into(self.square(x)[:2], out[2:])
        return out + 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("square", [call_square, SQUARES["triton_op"]], ids=["call", "operator"])
def test_export_keeps_the_calls(square, strict):
    example, x = torch.randn(2, 4, 4)
    expected = torch.cat([torch.ones(2, 4), 2 * x[:2] ** 2 + 1])
    program = torch.export.export(Exported(square), (xla(example),), strict=strict)
    assert_close(program.module()(xla(x)), expected)
    assert_close(program.run_decompositions().module()(xla(x)), expected)


def test_stablehlo_keeps_the_calls():
    program = torch.export.export(Exported(call_square), (xla(torch.randn(4, 4)),))
    text = exported_program_to_stablehlo(program).get_stablehlo_text()
    assert text.count("@triton_kernel_call") == 2


def test_export_on_cpu_examples_needs_an_operator(monkeypatch):
    # Once a process has CUDA tensors, Triton's own driver gets such launches.
    monkeypatch.setattr("torch_xla_triton.launch.driver.cuda_in_use", lambda: False)
    example = torch.randn(4, 4)
    with pytest.raises(ValueError, match="'square_forward': argument 'x' is on cpu"):
        torch.export.export(Exported(call_square), (example,))
    program = torch.export.export(Layer(SQUARES["triton_op"]), (torch.randn(8),))
    assert "@triton_kernel_call" in exported_program_to_stablehlo(program).get_stablehlo_text()


def test_saved_program():
    example, x = torch.randn(2, 4, 4)
    program = torch.export.export(Exported(call_square), (xla(example),))
    file = io.BytesIO()
    torch.export.save(program, file)
    assert_equal(torch.export.load(file).module()(xla(x)), program.module()(xla(x)))
