"""Autocast, `custom_fwd` and `custom_bwd` mean on XLA what they mean on CUDA."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_equal, xla
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from torch_xla_triton import dispatch
from torch_xla_triton._tensors import Cast
from torch_xla_triton.dispatch import Stage, kernels, registry

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def test_the_same_operators_are_cast():
    names = [n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    on_cuda, on_xla = (
        {name for name in names if dispatch.has_kernel(name, key)}
        for key in ("AutocastCUDA", "AutocastXLA")
    )
    only_cudas = {name for name in on_cuda if "cudnn" in name or "_thnn_fused" in name}
    assert on_cuda - on_xla == only_cudas | {"_scaled_dot_product_flash_attention"}
    rules = registry.declared(Stage.AUTOCAST)
    not_cast = {name for name, rule in rules.items() if rule.value == Cast.NOTHING}
    assert on_xla - on_cuda - kernels.written_in_python <= not_cast
    assert on_cuda.isdisjoint(not_cast)


# Each takes two [4, 4] tensors.
CALLS = {
    "cat": lambda a, b: torch.cat([a, b]),
    "stack": lambda a, b: torch.stack([a, b]),
    "index_copy": lambda a, b: a.index_copy(0, torch.arange(4, device=a.device), a),
    "addcmul": lambda a, b: torch.addcmul(a, b, b),
    "atan2": torch.atan2,
    "dot": lambda a, b: a.flatten() @ b.flatten(),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b, a]),
    "sum into a dtype": lambda a, b: a.sum(0, dtype=FP16),
    "cumsum": lambda a, b: a.cumsum(0),
    "norm": lambda a, b: a.norm(),
    "trace": lambda a, b: a.trace(),
    "adaptive average": lambda a, b: F.adaptive_avg_pool2d(a.view(1, 4, 4), 3),
    "log_sigmoid": lambda a, b: F.logsigmoid(a),
    "probabilities": lambda a, b: F.binary_cross_entropy(a.sigmoid(), a.sigmoid()),
}


def outcome(call, device, dtypes):
    a, b = (torch.ones(4, 4, dtype=dtype, device=device) for dtype in dtypes)
    try:
        with torch.autocast("cuda", BF16):
            return call(a, b).dtype
    except RuntimeError as error:
        return str(error)[:30]


@pytest.mark.parametrize("name", CALLS)
def test_results_have_cudas_dtypes(name):
    for dtypes in (BF16, BF16), (FP16, FP16), (BF16, FP32), (FP32, FP16), (FP32, FP32):
        with FakeTensorMode():
            expected = outcome(CALLS[name], "cuda", dtypes)
        assert outcome(CALLS[name], "xla", dtypes) == expected, dtypes


# A fake tensor skips their kernels, inside which autocast applies on CUDA too, or takes any dtypes.
UNLIKE_FAKES = ("pinv", "_safe_softmax", "_softmax_backward_data")


def dtypes_under_autocast(operator, sample, dtype, device):
    def moved(tensor):
        own = dtype if tensor.dtype == FP32 else tensor.dtype
        if device == "cuda":
            return torch.empty(tensor.shape, dtype=own, device=device)
        return tensor.to(own).to(device)

    arguments = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map_only(torch.Tensor, moved, arguments)
    with torch.autocast("cuda", BF16):
        results = tree_leaves(operator(*args, **kwargs))
    return [result.dtype for result in results if isinstance(result, torch.Tensor)]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_every_operator_has_cudas_dtypes(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    compared, differences = 0, {}
    for operator in op_db:
        if not {dtype, FP32} <= set(operator.supported_dtypes("cuda")):
            continue
        for sample in list(itertools.islice(operator.sample_inputs("cpu", FP32), 10))[-1:]:
            try:
                with FakeTensorMode():
                    expected = dtypes_under_autocast(operator, sample, dtype, "cuda")
                actual = dtypes_under_autocast(operator, sample, dtype, "xla")
            except Exception:  # It needs values or a GPU, or XLA lacks it.
                continue
            compared += 1
            if actual != expected and not any(part in operator.name for part in UNLIKE_FAKES):
                differences[operator.full_name] = actual, expected
    assert compared > 350
    assert not differences, "\n".join(map(str, differences.items()))


@pytest.mark.parametrize("dtype", [FP16, torch.float8_e4m3fn])
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_joining_keeps_the_dtype(join, dtype):
    parts = torch.randn(2, 5).to(dtype).unbind()
    with torch.autocast("xla", BF16):
        actual = join([part.to("xla") for part in parts])
    assert actual.dtype == dtype
    assert_equal(actual.float(), join(parts).float())


def test_the_state_of_a_region_for_cuda():
    x = torch.randn(3, 3).to(BF16).to("xla")
    with torch.autocast("cuda", BF16):
        assert (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")) == (True, BF16)
        with torch.autocast("cuda", FP32):
            assert (x @ x).dtype == FP32
    with torch.autocast("xla", BF16), torch.autocast("cuda", enabled=False), torch.autocast("cuda"):
        assert (x.float() @ x).dtype == BF16
    assert not torch.is_autocast_enabled()
    assert not torch.is_autocast_enabled("xla")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_recomputed_in_the_same_region(use_reentrant):
    def scaled_square(x):
        return (x * (3 if torch.is_autocast_enabled() else 1)).square()

    values = torch.randn(5)
    x = values.to("xla").requires_grad_()
    with torch.autocast("cuda", BF16):
        y = checkpoint(scaled_square, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert_close(x.grad, 18 * values)


def passing_on(function):
    return functools.wraps(function)(lambda *args: function(*args))


def square(cast_inputs):
    class Square(torch.autograd.Function):
        @staticmethod
        @passing_on
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast_inputs)
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            [x] = ctx.saved_tensors
            return grad @ x.T + x.T @ grad

    return Square.apply


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True)])
@pytest.mark.parametrize("device_type", ["cuda", "xla"])
def test_custom_fwd_casts_its_inputs(device_type, wrap):
    x, function = xla([[200.0] * 4] * 4, FP16).requires_grad_(), square(FP32)
    with torch.autocast(device_type, FP16):
        y = wrap(lambda x: function(x))(x)
    y.sum().backward()
    assert (y.dtype, y[0, 0].item(), x.grad[0, 0].item()) == (FP32, 160_000, 1600)
    assert function(x).dtype == FP16


@pytest.mark.parametrize("device_type", ["cuda", "xla", None])
def test_custom_bwd_has_the_forward_passs_autocast(device_type):
    values = torch.randn(4, 4)
    x = values.to("xla").requires_grad_()
    with torch.autocast(device_type, BF16) if device_type else contextlib.nullcontext():
        y = square(None)(x)
    with contextlib.nullcontext() if device_type else torch.autocast("xla", BF16):
        y.backward(torch.ones_like(y))
    values, ones = values.to(y.dtype), torch.ones(4, 4, dtype=y.dtype)
    assert y.dtype == (BF16 if device_type else FP32)
    assert_close(x.grad, ones @ values.T + values.T @ ones, atol=1e-5, rtol=0)


@pytest.mark.sweep
def test_what_was_set_up_before_init(run_program):
    source = """
        import torch_xla_triton, torch, torch_xla, torch_xla.backends

        class Square(torch.autograd.Function):
            @staticmethod
            @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
            def forward(ctx, x):
                return x @ x

        torch_xla.backends.set_mat_mul_precision("high")
        torch_xla_triton.init()
        with torch.autocast("xla", torch.float16):
            print(Square.apply(torch.full((4, 4), 200.0).half().to("xla"))[0, 0].item())
        print(torch_xla.backends.get_mat_mul_precision())
    """
    assert run_program(source).stdout.split() == ["160000.0", "high"]
