"""Where `scaled_dot_product_attention` goes on XLA tensors, and what it gives."""

import contextlib

import pytest
import torch
import torch_xla
from support import assert_close, counter, pending_hlo
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
CLOSE = {"atol": 0.03, "rtol": 0.03}


def inputs(shape=(2, 2, 24, 64), dtype=torch.bfloat16):
    tensors = [torch.randn(shape).to(dtype) for _ in range(3)]
    return [t.to("xla").requires_grad_() for t in tensors], [
        t.float().requires_grad_() for t in tensors
    ]


def is_fused(output):
    return " dot(" not in pending_hlo(output) and "custom-call" in pending_hlo(output)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", [None, "aot_eager", "openxla"])
@pytest.mark.parametrize("shape", [(2, 2, 24, 64), (3, 24, 32)])
def test_with_gradients(shape, backend):
    def function(query, key, value):
        return attention(query, key.sin(), value, is_causal=True)

    ours, theirs = inputs(shape)
    upstream, fallbacks = torch.randn(shape), counter("TritonAttentionFallbacks")
    with sdpa_kernel(FUSED):
        output = (
            torch.compile(function, backend=backend, fullgraph=True) if backend else function
        )(*ours)
    output.backward(upstream.to(output))
    function(*theirs).backward(upstream)
    torch_xla.sync()
    assert counter("TritonAttentionFallbacks") <= fallbacks  # openxla clears the counters.
    assert_close(output, function(*theirs), **CLOSE)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual.grad, expected.grad, **CLOSE)


def test_in_inference_mode_and_under_autocast():
    (query, key, value), theirs = inputs()
    with sdpa_kernel(FUSED), torch.inference_mode(), torch.autocast("xla", torch.bfloat16):
        output = attention(query.float(), key, value)
    assert output.dtype == torch.bfloat16 and is_fused(output)
    assert_close(output, attention(*theirs), **CLOSE)


@pytest.mark.parametrize(
    ("backends", "dtype", "fused_on_gpu", "fused_on_host"),
    [
        (None, torch.bfloat16, True, False),
        (None, torch.float32, False, False),
        ([SDPBackend.MATH], torch.bfloat16, False, False),
        ([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], torch.float16, True, True),
        ([SDPBackend.EFFICIENT_ATTENTION], torch.float32, False, False),
    ],
)
def test_the_choice_is_counted(on_gpu, backends, dtype, fused_on_gpu, fused_on_host):
    ours, theirs = inputs(dtype=dtype)
    before = counter("TritonAttentionFallbacks")
    with sdpa_kernel(backends) if backends else contextlib.nullcontext():
        output = attention(*ours)
    expected = fused_on_gpu if on_gpu else fused_on_host
    assert (is_fused(output), counter("TritonAttentionFallbacks") == before) == (expected, expected)
    assert_close(output, attention(*theirs), **CLOSE)


@pytest.mark.hopper
def test_sdpa_kernel_chooses_between_cudnn_and_triton():
    tensors, _ = inputs((2, 2, 128, 64))
    for backend, uses_cudnn in zip(FUSED, (True, False), strict=True):
        with sdpa_kernel(backend):
            assert ("__cudnn$" in pending_hlo(attention(*tensors))) == uses_cudnn


def test_no_available_kernel():
    with sdpa_kernel(FUSED), pytest.raises(RuntimeError, match=r"No available kernel.*float32"):
        attention(*inputs(dtype=torch.float32)[0])


@pytest.mark.parametrize("backends", [FUSED, [SDPBackend.MATH]])
@pytest.mark.parametrize("as_floats", [False, True])
def test_masked_keys_may_hold_nan(backends, as_floats):
    query, key, value = torch.randn(3, 1, 2, 4, 64).bfloat16()
    expected = attention(query, key[:, :, :2], value[:, :, :2])
    key[:, :, 2:] = value[:, :, 2:] = torch.nan
    mask = torch.tensor([[1, 1, 0, 0]]).bfloat16().log() if as_floats else torch.arange(4)[None] < 2
    with sdpa_kernel(backends):
        output = attention(*(tensor.to("xla") for tensor in (query, key, value, mask)))
    assert_close(output, expected, **CLOSE)


def test_torch_func_falls_back():
    ours, theirs = inputs()
    gradient = torch.func.grad(lambda *tensors: attention(*tensors).float().sum())
    with sdpa_kernel([*FUSED, SDPBackend.MATH]):
        assert_close(gradient(*ours), gradient(*theirs), **CLOSE)
