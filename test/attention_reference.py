"""Compares flash_attention, forward and backward, with float64 attention on the CPU."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from torch_xla_triton.ops import flash_attention

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def check_attention(
    query_length,
    key_length,
    *,
    batch=1,
    heads=1,
    key_heads=None,
    head_size=64,
    dtype=torch.float16,
    mask=None,
    is_causal=False,
    scale=None,
    heads_last=False,
    attention=flash_attention,
    device="xla",
):
    generator = torch.Generator().manual_seed(0)
    query_shape = (batch, heads, query_length, head_size)
    key_shape = (batch, key_heads or heads, key_length, head_size)
    *inputs, output_grad = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in (query_shape, key_shape, key_shape, query_shape)
    )
    moved = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    options = {"scale": scale, "enable_gqa": key_heads is not None}

    visible = torch.ones(query_length, key_length, dtype=torch.bool)
    if is_causal:
        visible = visible.tril()
    if mask is not None:
        visible = visible & mask
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = scaled_dot_product_attention(*exact, visible, **options)
    expected_grads = torch.autograd.grad(expected, exact, output_grad.double())

    mask = None if mask is None else mask.to(device)
    output = attention(*moved, mask, is_causal=is_causal, heads_last=heads_last, **options)
    grads = torch.autograd.grad(output, moved, output_grad.to(device))

    assert (output.shape, output.dtype) == (query_shape, dtype)
    # One transfer, so that XLA runs each kernel once.
    results = torch.cat([tensor.detach().flatten() for tensor in (output, *grads)]).cpu()
    references = [tensor.detach().flatten() for tensor in (expected, *expected_grads)]
    results = results.split([tensor.numel() for tensor in references])
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, result, reference in zip(names, results, references, strict=True):
        error = relative_error(result, reference)
        assert error < TOLERANCES[dtype], f"{name} is off by {error:.1e}"
