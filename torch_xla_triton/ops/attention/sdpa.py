"""`scaled_dot_product_attention`: takes the fused kernels where CUDA would take its own."""

from typing import Any

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from torch_xla_triton._tensors import Rule
from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.ops import library
from torch_xla_triton.ops.attention import masking, validation
from torch_xla_triton.ops.attention.function import flash_attention
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import counters

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _fused_kernels_enabled() -> tuple[bool, bool, bool]:
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()


def _may_fuse() -> bool:
    """Follows `sdpa_kernel`. The host back end's kernels are slow, so it fuses only on request."""
    fused = _fused_kernels_enabled()
    if cuda.math_sdp_enabled() and torch._C._get_sdp_priority_order()[0] == SDPBackend.MATH.value:
        return False
    is_default = all(fused) and cuda.math_sdp_enabled()
    return any(fused) and (backend.current().on_gpu or not is_default)


def _obstacle(
    tensors: Triple, mask: Any, dropout_p: float, scale: Any, enable_gqa: bool
) -> str | None:
    """Why no fused kernel can take the call."""
    if library.is_under_torch_func():
        return "it is under torch.func or forward-mode differentiation"
    try:
        validation.check_tensors(*tensors, enable_gqa)
        validation.check_numbers(dropout_p, scale, None, None)
        is_bias = mask is not None and mask.is_floating_point()
        mask, bias = (None, mask) if is_bias else (mask, None)
        validation.check_extras(tensors[0], tensors[1], mask, bias, None, None)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _has_heads_last(query: torch.Tensor) -> bool:
    """True for the usual query, which is a projection split into heads and then transposed."""
    _, by_head, by_position, _ = query.stride()
    return by_head < by_position


@override("scaled_dot_product_attention", Stage.ROUTE, autocast="lower_precision")
def _scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """On XLA, PyTorch would hold the whole matrix of scores."""
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    is_unbatched = query.ndim == key.ndim == value.ndim == 3
    tensors = (query[None], key[None], value[None]) if is_unbatched else (query, key, value)
    if _may_fuse():
        obstacle = _obstacle(tensors, attn_mask, dropout_p, scale, enable_gqa)
        if obstacle is None:
            options["heads_last"] = _has_heads_last(tensors[0])
            output = flash_attention(*tensors, attn_mask, dropout_p, is_causal, **options)
            return output[0] if is_unbatched else _laid_out(output, query, key, value, attn_mask)
        # On CUDA, the memory-efficient kernel takes nearly every call.
        if not (cuda.math_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
            raise RuntimeError(f"No available kernel for scaled_dot_product_attention: {obstacle}")

    if not (cuda.math_sdp_enabled() or any(_fused_kernels_enabled())):
        raise RuntimeError("No available kernel for scaled_dot_product_attention: all are disabled")
    counters.add("TritonAttentionFallbacks")
    output = _materialised(query, key, value, attn_mask, dropout_p, is_causal, options)
    return _laid_out(output, query, key, value, attn_mask)


def _laid_out(output: torch.Tensor, *inputs: Any) -> torch.Tensor:
    """CUDA's memory-efficient kernel puts the heads last. Its other fused ones follow the query."""
    query, key, value, mask = inputs
    is_fused = (
        query.ndim == 4
        and query.dtype != torch.float64
        and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
        and any(_fused_kernels_enabled())
    )
    if not is_fused:
        return output
    is_single = query.dtype == torch.float32
    is_efficient = is_single and query.shape[1] == key.shape[1] and query.shape[-1] % 4 == 0
    if is_efficient or (not is_single and _has_heads_last(query)):
        return output.transpose(1, 2).contiguous().transpose(1, 2)
    if mask is not None and not is_single and storage.is_lazy(output):
        layouts.follow("scaled_dot_product_attention", Rule.ALWAYS_UNKNOWN, [], [output])
    return output


def _materialised(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    options: dict[str, Any],
) -> torch.Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got"
            f" {query.dtype}, {key.dtype} and {value.dtype}."
        )
    if is_causal and key.shape[-2] > query.shape[-2]:
        key, value = (tensor[..., : query.shape[-2], :] for tensor in (key, value))
        mask = None if mask is None else mask[..., : query.shape[-2]]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        elif not mask.is_floating_point():
            raise RuntimeError(f"attn_mask must be boolean or floating-point, not {mask.dtype}")
        if is_causal:
            past = mask.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
            mask, is_causal = torch.where(past, mask, -torch.inf), False
        shown = torch.atleast_2d(mask.detach() != -torch.inf)
        key, value = (masking.without_unseen(tensor, shown) for tensor in (key, value))
    math = torch.ops.aten._scaled_dot_product_attention_math
    return math(query, key, value, mask, dropout_p, is_causal, **options)[0]
