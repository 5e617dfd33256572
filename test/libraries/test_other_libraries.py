"""Libraries that the suite does not install. `make libraries` does, and runs these."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
import torch.nn.functional as F
import triton
from library_check import TF32, check
from library_references import EPS, rms_norm
from support import assert_close, counter, xla

pytestmark = pytest.mark.sweep


def load(module):
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    return importlib.import_module(module)


def launched(function, *args, **kwargs):
    before = counter("TritonLaunches")
    result = function(*(xla(a) if torch.is_tensor(a) else a for a in args), **kwargs)
    assert counter("TritonLaunches") > before
    return result


_UNARY = [
    "abs",
    "cos",
    "erf",
    "exp",
    "gelu",
    "neg",
    "reciprocal",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "tanh",
]
_BINARY = ["add", "sub", "mul", "true_divide", "maximum", "minimum", "gt", "le", "eq"]
_WHOLE = ["sum", "mean", "max", "min", "prod", "argmax"]
# By FlagGems' name: the call, given its function or PyTorch's, and PyTorch's.
GEMS = {
    **{
        name: (lambda f, x, y: f(x), getattr(torch, name, None) or getattr(F, name))
        for name in _UNARY + _WHOLE
    },
    **{name: (lambda f, x, y: f(x, y), getattr(torch, name)) for name in _BINARY},
    "clamp": (lambda f, x, y: f(x, 0.7, 1.1), torch.clamp),
    "where_self": (lambda f, x, y: f(x > 1, x, y), torch.where),
    "sum_dim": (lambda f, x, y: f(x, [1]), torch.sum),
    "mean_dim": (lambda f, x, y: f(x, [0]), torch.mean),
    "amax": (lambda f, x, y: f(x, [1]), torch.amax),
    "cumsum": (lambda f, x, y: f(x, 1), torch.cumsum),
    "var_mean": (lambda f, x, y: torch.stack(f(x, [1])), torch.var_mean),
    "vector_norm": (lambda f, x, y: f(x, 2, [1]), torch.linalg.vector_norm),
    "softmax": (lambda f, x, y: f(x, 1), torch.softmax),
    "log_softmax": (lambda f, x, y: f(x, 1), torch.log_softmax),
    "triu": (lambda f, x, y: f(x, 1), torch.triu),
    "layer_norm": (lambda f, x, y: f(x, [16], y[0], y[1], EPS)[0], torch.native_layer_norm),
    "rms_norm": (lambda f, x, y: f(x, [16], y[0], EPS), F.rms_norm),
    "group_norm": (
        lambda f, x, y: f(x.contiguous(), y[0].contiguous(), y[1].contiguous(), 16, 16, 1, 2, EPS)[
            0
        ],
        torch.native_group_norm,
    ),
    "mm": (lambda f, x, y: f(x, y), torch.mm),
    "bmm": (lambda f, x, y: f(x[None], y[None]), torch.bmm),
    "addmm": (lambda f, x, y: f(y[0], x, y), torch.addmm),
    "mv": (lambda f, x, y: f(x, y[0]), torch.mv),
}
# These ignore their inputs' strides, on CUDA too.
_NEED_DENSE_MEMORY = ("argmax", "min", "mul", "prod")
LAYOUTS = {
    "dense": lambda x: x[:16, :16].contiguous(),
    "transposed": lambda x: x[:16, :16].contiguous().t(),
    "sliced": lambda x: x[1:17, ::2],
}


@pytest.fixture
def few_configs(monkeypatch):
    prune = triton.runtime.Autotuner.prune_configs
    monkeypatch.setattr(
        triton.runtime.Autotuner, "prune_configs", lambda self, kwargs: prune(self, kwargs)[:2]
    )


@pytest.mark.parametrize("name", GEMS)
def test_flag_gems(name, few_configs):
    """Each layout twice, since the second launch comes from the library's own cache."""
    function, (call, reference) = getattr(load("flag_gems"), name), GEMS[name]
    for layout in [*LAYOUTS.values()][: 1 if name in _NEED_DENSE_MEMORY else None] * 2:
        x, y = torch.rand(2, 20, 32) + 0.5
        out = launched(lambda x, y, layout=layout: call(function, layout(x), layout(y)), x, y)
        assert_close(out, call(reference, layout(x), layout(y)), rtol=2e-3, atol=1e-4)


def test_flag_gems_in_place_of_pytorchs_operators(few_configs):
    gems, x = load("flag_gems"), torch.randn(8, 16)
    with gems.use_gems():
        out = launched(lambda x: torch.softmax(x.sin_() + 1, 1), x)
    assert_close(out, torch.softmax(x.sin() + 1, 1))


def test_flag_gems_dropout():
    gems, x = load("flag_gems"), torch.rand(1024) + 1
    (out, kept), (_, other) = (launched(gems.dropout, x, 0.5) for _ in range(2))
    assert_close(out, x * 2 * kept.cpu())
    assert 400 < kept.sum() < 624 and 400 < (kept != other).sum() < 624


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes_four_bits(kind):
    functions, kernels = load("bitsandbytes.functional"), load("bitsandbytes.backends.triton.ops")
    x = torch.randn(8, 64)
    true, state = functions.quantize_4bit(x, blocksize=64, quant_type=kind)
    expected = functions.dequantize_4bit(true, state)
    packed, scales = launched(kernels.quantize_4bit, x, 64, kind, torch.uint8)
    out = launched(kernels.dequantize_4bit, packed, scales, 64, kind, x.shape, x.dtype)
    assert_close(out, expected, rtol=1e-3, atol=1e-3)
    out = functions.dequantize_4bit(*functions.quantize_4bit(xla(x), blocksize=64, quant_type=kind))
    assert_close(out, expected, rtol=1e-3, atol=1e-3)


def test_bitsandbytes_eight_bits():
    functions, kernels = load("bitsandbytes.functional"), load("bitsandbytes.backends.triton.ops")
    x, code = torch.randn(4, 256), functions.create_dynamic_map()
    codes, scales = launched(kernels.quantize_blockwise, x, code, 256)
    nearest = ((x / x.abs().amax(1, keepdim=True))[..., None] - code).abs().argmin(-1)
    assert_close(codes, nearest.byte())
    out = launched(kernels.dequantize_blockwise, codes, scales, code, 256, x.dtype)
    assert_close(out, code[nearest] * x.abs().amax(1, keepdim=True))


def test_torchao_integer_product(few_configs):
    load("torchao.prototype.quantized_training.int8_mm")
    left, right = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    rows, columns = torch.rand(2, 32)
    out = launched(torch.ops.torchao.scaled_int8_mm, left, right, rows, columns)
    assert_close(
        out, (left.float() @ right.float()) * rows[:, None] * columns, rtol=1e-4, atol=1e-2
    )


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchao_float8_training_uncompiled(recipe):
    float8 = load("torchao.float8")
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 16)), torch.randn(2, 16, 32)
    expected = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model.to("xla"), config=config)
    model(x.to("xla")).square().sum().backward()
    assert (model[0].weight.grad.cpu() - expected).norm() < 0.1 * expected.norm()


def test_torchao_float8_training_saves_no_inner_value_of_an_activation(fresh_compiler):
    def block(layers, x):
        return layers[2](F.silu(layers[0](x)) * layers[1](x)).square().sum()

    sizes = (32, 112), (32, 112), (112, 32)
    layers = torch.nn.ModuleList(torch.nn.Linear(*each, bias=False) for each in sizes)
    x, saved = torch.randn(48, 32), []
    expected = torch.autograd.grad(block(layers, x), layers[1].weight)[0]
    load("torchao.float8").convert_to_float8_training(layers.to("xla"))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = torch.compile(block)(layers, x.to("xla"))
    assert sum(each.numel() == 48 * 112 and each.itemsize > 1 for each in saved) == 2
    loss.backward()
    assert (layers[1].weight.grad.cpu() - expected).norm() < 0.15 * expected.norm()


def test_torchao_blockwise_float8(few_configs):
    module, x = load("torchao.kernel.blockwise_quantization"), torch.randn(128, 256)
    codes, scales = launched(module.fp8_blockwise_weight_quant, x)
    assert_close(scales, x.view(1, 128, 2, 128).abs().amax((1, 3)) / 448)
    out = launched(module.fp8_blockwise_weight_dequant, codes, scales)
    assert_close(out, x, rtol=0.07, atol=1e-3)


def test_torchao_rowwise_float8(few_configs):
    module = load("torchao.prototype.moe_training.kernels.float8_rowwise")
    x = torch.randn(2, 32, 64).bfloat16()
    codes, scales = launched(lambda x: module.triton_fp8_rowwise_3d_transpose_rhs(x.mT), x)
    assert_close(codes.float() / scales[:, None], x.float(), rtol=0.07, atol=1e-3)


def test_cut_cross_entropy():
    loss = load("cut_cross_entropy").linear_cross_entropy
    inputs = [torch.randn(24, 32).bfloat16(), (torch.randn(300, 32) / 4).bfloat16()]
    check(
        lambda x, weight, target: loss(x, weight, target, impl="cce"),
        lambda x, weight, target: F.cross_entropy(x @ weight.t(), target),
        inputs,
        [torch.randint(300, (24,))],
    )


@pytest.fixture
def without_extensions(monkeypatch):
    """Both packages import their CUDA C++ first, which their Triton modules do not use."""
    for name in ("selective_scan_cuda", "flash_attn_2_cuda"):
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))


def test_mamba_gated_norm(without_extensions):
    norm = load("mamba_ssm.ops.triton.layernorm_gated").rmsnorm_fn
    check(
        lambda x, weight, z: norm(x, weight, None, z, EPS),
        lambda x, weight, z: rms_norm(x, weight) * F.silu(z),
        [torch.randn(6, 32), torch.randn(32), torch.randn(6, 32)],
    )


def test_mamba_chunked_scan(without_extensions, few_configs):
    scan = load("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined

    def recurrence(x, step, decay, into, out_of):
        state, outputs = 0, []
        for t in range(x.shape[1]):
            update = (x[:, t] * step[:, t, :, None])[..., None] * into[:, t, :, None]
            state = state * (step[:, t] * decay).exp()[..., None, None] + update
            outputs.append((state * out_of[:, t, :, None]).sum(-1))
        return torch.stack(outputs, 1)

    inputs = [torch.randn(1, 24, 2, 16), torch.rand(1, 24, 2), -torch.rand(2)]
    inputs += [torch.randn(1, 24, 1, 16) for _ in range(2)]
    check(lambda *args: scan(*args, chunk_size=16), recurrence, inputs, tolerance=TF32)


def test_flash_attn_norm(without_extensions, few_configs):
    norm = load("flash_attn.ops.triton.layer_norm").layer_norm_fn
    check(
        lambda x, weight, bias: norm(x, weight, bias, eps=EPS),
        lambda x, weight, bias: F.layer_norm(x, (32,), weight, bias, EPS),
        [torch.randn(6, 32), torch.randn(32), torch.randn(32)],
    )


def test_flash_attn_cross_entropy(without_extensions):
    loss = load("flash_attn.ops.triton.cross_entropy").cross_entropy_loss
    check(
        lambda x, target: loss(x, target)[0],
        lambda x, target: F.cross_entropy(x, target, reduction="none"),
        [torch.randn(6, 50)],
        [torch.randint(50, (6,))],
    )


def test_flash_attn_rotary(without_extensions):
    module = load("flash_attn.layers.rotary")
    angles = torch.randn(5, 8)
    check(
        module.apply_rotary_emb,
        module.apply_rotary_emb_torch,
        [torch.randn(1, 5, 2, 16)],
        [angles.cos(), angles.sin()],
    )
