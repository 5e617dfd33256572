"""The inputs that the kernels take, and an error for each kind that they do not."""

import torch

from torch_xla_triton.ops.attention.configs import HEAD_SIZES

_DTYPES = (torch.float16, torch.bfloat16)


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
    if query.shape[3] != key.shape[3] or max(key.shape[3], value.shape[3]) > HEAD_SIZES[-1]:
        rule = f"must have head sizes of at most {HEAD_SIZES[-1]}, the first two equal"
        raise _shape_error(rule, query, key, value)
    if key.shape[:3] != value.shape[:3] or query.shape[0] != key.shape[0]:
        raise _shape_error("must have one batch size, and one value a key", query, key, value)
    if query.numel() == 0 or key.numel() == 0 or value.numel() == 0:
        raise _shape_error("must not be empty", query, key, value)
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise _shape_error("must have as many heads, unless enable_gqa=True", query, key, value)
    if query.shape[1] % key.shape[1] != 0:
        raise _shape_error("must have a whole number of query heads a key head", query, key, value)


def check_extras(
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    sequence_ids: torch.Tensor | None,
) -> None:
    named = (
        ("attn_mask", mask),
        ("attn_mask", bias),
        ("sinks", sinks),
        ("sequence_ids", sequence_ids),
    )
    for name, tensor in named:
        if tensor is not None and tensor.device != query.device:
            raise ValueError(f"{name} is on {tensor.device}, but query is on {query.device}")
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError(f"attn_mask must be boolean or floating-point, not {mask.dtype}")
    batch, heads, queries, keys = scores_shape = (*query.shape[:3], key.shape[2])
    for table in (mask, bias):
        if table is not None and (
            table.ndim > 4
            or any(
                table.shape[i] != 1 and table.shape[i] != scores_shape[i]
                for i in range(-table.ndim, 0)
            )
        ):
            raise ValueError(
                f"attn_mask of shape {tuple(table.shape)} does not broadcast to {scores_shape}"
            )
    if sinks is not None and (sinks.shape != (heads,) or not sinks.is_floating_point()):
        raise ValueError(f"sinks must be {heads} floats, not {sinks.dtype}{list(sinks.shape)}")
    if (ids := sequence_ids) is not None and (
        ids.shape != (batch, queries) or queries != keys or ids.is_floating_point()
    ):
        raise ValueError(
            f"sequence_ids must be integers [{batch}, {queries}], with as many keys as queries, not"
            f" {ids.dtype}{list(ids.shape)} with {keys} keys"
        )


def check_numbers(
    dropout_p: float, scale: float | None, sliding_window: int | None, softcap: float | None
) -> None:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}")
    for name, number in ("scale", scale), ("sliding_window", sliding_window), ("softcap", softcap):
        if number is not None and not number > 0:
            raise ValueError(f"{name} must be positive, not {number}")


def _shape_error(
    rule: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> ValueError:
    return ValueError(
        f"query, key and value {rule}; their shapes are "
        f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    )
