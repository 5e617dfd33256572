"""The inputs that the kernels take, and an error for each kind that they do not."""

import torch

_DTYPES = (torch.float16, torch.bfloat16)
_HEAD_SIZES = (64, 128)


def check_tensors(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> None:
    if not query.ndim == key.ndim == value.ndim == 4:
        raise _shape_error("must be [batch, heads, length, head size]", query, key, value)
    if not query.dtype == key.dtype == value.dtype or query.dtype not in _DTYPES:
        raise TypeError(
            "query, key and value must be all float16 or all bfloat16, "
            f"not {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if not query.device == key.device == value.device or query.device.type not in ("xla", "cuda"):
        raise ValueError(
            "query, key and value must be on one XLA or CUDA device, "
            f"not {query.device}, {key.device} and {value.device}"
        )
    if not query.shape[3] == key.shape[3] == value.shape[3] or query.shape[3] not in _HEAD_SIZES:
        raise _shape_error("must all have head size 64, or all 128", query, key, value)
    if key.shape != value.shape or query.shape[0] != key.shape[0]:
        raise _shape_error("must have one batch size, and one value a key", query, key, value)
    if query.numel() == 0 or key.numel() == 0:
        raise _shape_error("must not be empty", query, key, value)
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise _shape_error("must have as many heads, unless enable_gqa=True", query, key, value)
    if query.shape[1] % key.shape[1] != 0:
        raise _shape_error("must have a whole number of query heads a key head", query, key, value)


def check_mask(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> None:
    if mask.dtype != torch.bool:
        raise NotImplementedError(
            f"flash_attention takes no additive mask: attn_mask must be boolean, not {mask.dtype}"
        )
    if mask.device != query.device:
        raise ValueError(f"attn_mask is on {mask.device}, but query is on {query.device}")
    scores_shape = (*query.shape[:3], key.shape[2])
    if mask.ndim > 4 or any(
        mask.shape[dim] != 1 and mask.shape[dim] != scores_shape[dim]
        for dim in range(-mask.ndim, 0)
    ):
        raise ValueError(
            f"attn_mask of shape {tuple(mask.shape)} does not broadcast to {scores_shape}"
        )


def check_options(dropout_p: float, scale: float | None) -> None:
    if dropout_p != 0:
        raise NotImplementedError(
            f"flash_attention has no dropout: dropout_p must be 0, not {dropout_p}"
        )
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")


def _shape_error(
    rule: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> ValueError:
    return ValueError(
        f"query, key and value {rule}; their shapes are "
        f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    )
