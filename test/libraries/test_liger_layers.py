"""Liger's activations, norms, rope and embedding."""

import pytest
import torch
import torch.nn.functional as F
from library_check import both_dtypes, check
from library_references import EPS, rms_norm, rotate
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.transformers import functional as liger


@pytest.fixture
def shape(on_gpu):
    return (3, 37, 1001) if on_gpu else (2, 3, 20)


def sparsemax(x):
    # The threshold is the largest of those that each prefix of the sorted row would need.
    prefix_sums = x.sort(descending=True).values.cumsum(-1)
    thresholds = (prefix_sums - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def liger_rms_norm(x, weight):
    return liger.liger_rms_norm(x, weight, EPS)


@both_dtypes
def test_softmax(shape, dtype):
    check(liger.liger_softmax, lambda x: x.softmax(-1), [torch.randn(shape, dtype=dtype)])


def test_sparsemax(shape):
    check(liger.liger_sparsemax, sparsemax, [torch.randn(shape)])


@both_dtypes
def test_swiglu(shape, dtype):
    check(liger.liger_swiglu, lambda a, b: F.silu(a) * b, torch.randn(2, *shape, dtype=dtype))


@both_dtypes
def test_geglu(shape, dtype):
    check(
        liger.liger_geglu,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        torch.randn(2, *shape, dtype=dtype),
    )


@both_dtypes
def test_rms_norm(shape, dtype):
    inputs = [torch.randn(shape, dtype=dtype), torch.randn(shape[-1], dtype=dtype)]
    check(liger_rms_norm, rms_norm, inputs)


def test_rms_norm_between_transposes(shape):
    """Neither the input nor the upstream gradient, which Liger overwrites, is contiguous."""
    check(
        lambda x, weight: liger_rms_norm(x.transpose(0, 2), weight).transpose(0, 1),
        lambda x, weight: rms_norm(x.transpose(0, 2), weight).transpose(0, 1),
        [torch.randn(shape[::-1]), torch.randn(shape[-1])],
    )


def test_rms_norm_under_a_sum(shape):
    """The upstream gradient is one number, expanded. The residual needs it after Liger's write."""
    check(
        lambda x, weight: ((x * x) + liger_rms_norm(x, weight)).sum(),
        lambda x, weight: ((x * x) + rms_norm(x, weight)).sum(),
        [torch.randn(shape), torch.randn(shape[-1])],
    )


@both_dtypes
def test_layer_norm(shape, dtype):
    check(
        lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, EPS),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
        [torch.randn(shape, dtype=dtype), *torch.randn(2, shape[-1], dtype=dtype)],
    )


@both_dtypes
def test_fused_add_rms_norm(shape, dtype):
    check(
        lambda x, residual, weight: liger.liger_fused_add_rms_norm(x, residual, weight, EPS),
        lambda x, residual, weight: (rms_norm(x + residual, weight), x + residual),
        [*torch.randn(2, *shape, dtype=dtype), torch.randn(shape[-1], dtype=dtype)],
    )


def test_group_norm(on_gpu):
    batch, channels, groups, length = (5, 21, 7, 333) if on_gpu else (2, 6, 2, 10)
    check(
        lambda x, weight, bias: liger.liger_group_norm(x, weight, bias, channels, groups, EPS),
        lambda x, weight, bias: F.group_norm(x, groups, weight, bias, EPS),
        [torch.randn(batch, channels, length), *torch.randn(2, channels)],
    )


@both_dtypes
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed"])
def test_rope(on_gpu, dtype, transposed):
    """Liger rotates a copy of contiguous inputs, and transposed ones in place."""
    batch, heads, length, width = (3, 3, 67, 80) if on_gpu else (2, 2, 3, 8)
    q = torch.randn(batch, 2 * heads, length, width, dtype=dtype)
    k = torch.randn(batch, heads, length, width, dtype=dtype)
    if transposed:
        q, k = q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous()
    angles = torch.randn(1, length, width // 2)

    def heads_first(x):
        return x.transpose(1, 2) if transposed else x

    def rope(q, k, cos, sin):
        cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
        return liger.liger_rope(heads_first(q), heads_first(k), cos, sin)

    check(
        rope,
        lambda q, k, cos, sin: (rotate(heads_first(q), cos, sin), rotate(heads_first(k), cos, sin)),
        [q, k],
        [angles.cos().to(dtype), angles.sin().to(dtype)],
    )


def test_embedding(on_gpu):
    """There are more tokens than rows, so the backward's atomic additions collide."""
    rows, width, tokens = (101, 45, (3, 133)) if on_gpu else (7, 12, (2, 9))
    check(
        LigerEmbeddingFunction.apply,
        lambda table, indices: table[indices],
        [torch.randn(rows, width)],
        [torch.randint(rows, tokens)],
    )
