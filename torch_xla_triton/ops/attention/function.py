"""`flash_attention`, and its place in autograd."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from torch_xla_triton.ops.attention.backward import backward
from torch_xla_triton.ops.attention.forward import forward
from torch_xla_triton.ops.attention.problem import Problem
from torch_xla_triton.ops.attention.validation import check_mask, check_options, check_tensors


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    heads_last: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention` in memory linear in the sequence length.

    Args:
        query: [batch, heads, query length, head size], in float16 or bfloat16, with a head size
            of 64 or 128. Under autocast, it is cast first, as are `key` and `value`.
        key: [batch, key heads, key length, head size].
        value: The same shape as `key`.
        attn_mask: Booleans that broadcast to [batch, heads, query length, key length], true where
            a query may see a key. A query that sees none gives zeros. It combines with
            `is_causal`. A mask of [batch, 1, 1, key length], as for padding, is the cheapest.
        dropout_p: Must be 0.
        is_causal: Whether query i sees keys 0 to i only, whatever the two lengths are.
        scale: A positive factor for the scores. The default is 1 / sqrt(head size).
        enable_gqa: Whether consecutive query heads may share a key head.
        heads_last: A hint that the inputs are transposes of [batch, length, heads, head size]
            tensors, and that the result will be transposed back. It changes no value or shape,
            but saves XLA the transposing copies.

    Returns:
        A tensor with the shape and dtype of `query`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 2, 40, 64, dtype=torch.bfloat16, device="xla")
        >>> torch_xla_triton.ops.flash_attention(q, k, v, is_causal=True).shape
        torch.Size([1, 2, 40, 64])
    """
    device_type = query.device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    check_tensors(query, key, value, enable_gqa)
    check_options(dropout_p, scale)
    if attn_mask is not None:
        check_mask(attn_mask, query, key)
        attn_mask = _as_dense_mask(attn_mask, key.shape[2])

    batch, heads, _, head_size = query.shape
    scale = head_size**-0.5 if scale is None else float(scale)
    group_size = heads // key.shape[1]
    problem = Problem(batch, heads, group_size, head_size, bool(is_causal), scale, bool(heads_last))
    inputs = [(t.transpose(1, 2) if heads_last else t).contiguous() for t in (query, key, value)]
    output = _FlashAttention.apply(*inputs, attn_mask, problem)
    return output.transpose(1, 2) if heads_last else output


def _as_dense_mask(mask: torch.Tensor, key_length: int) -> torch.Tensor:
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask.expand(-1, -1, -1, key_length).contiguous()


class _FlashAttention(torch.autograd.Function):
    """It saves and returns no views: XLA would copy each one that is alive at a sync."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        problem: Problem,
    ) -> torch.Tensor:
        output, log_sums = forward(problem, query, key, value, mask)
        ctx.save_for_backward(query, key, value, mask, output, log_sums)
        ctx.problem = problem
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, mask, output, log_sums = ctx.saved_tensors
        grads = backward(
            ctx.problem, query, key, value, mask, output, log_sums, output_grad.contiguous()
        )
        return *grads, None, None
