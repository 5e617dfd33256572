"""Which keys a query may see, worked out with PyTorch's operators before a kernel runs."""

import torch

from torch_xla_triton.ops.attention.problem import Inputs, Settings

# Beyond this a bias swamps any score, as finfo.min is meant to, and could overflow in base 2.
_HUGE_BIAS = 1e30
LOG2_E = 1.4426950408889634


def visible(inputs: Inputs) -> list[torch.Tensor]:
    """Boolean tables, each like `Inputs.mask`. A key is hidden if it is false in any."""
    tables = [] if inputs.mask is None else [inputs.mask]
    return tables if inputs.bias is None else [*tables, inputs.bias != -torch.inf]


def base_2_bias(bias: torch.Tensor) -> torch.Tensor:
    bias = bias.float()
    usual = bias.clamp(-_HUGE_BIAS, _HUGE_BIAS)
    # What is beyond only has to keep its order.
    return (usual + (bias - usual) / 256) * LOG2_E


def without_unseen(tensor: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Keys or values, [..., length, size], with zeros for those that no query sees in `table`.

    An unused slot of a cache may hold NaN, which a weight of zero would not remove.
    """
    seen = table.any(-2)
    if seen.ndim > 1 and tensor.ndim > 2 and seen.shape[-2] > tensor.shape[-3]:
        seen = seen.unflatten(-2, (tensor.shape[-3], -1)).any(-2)  # Over heads that share keys.
    return torch.where(seen[..., None], tensor, 0)


def by_position(queries: int, keys: int, settings: Settings, device: torch.device) -> torch.Tensor:
    """[queries, keys]: what causality and the window leave visible."""
    behind = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    near = behind.abs() < (settings.window or queries + keys)
    return near & (behind >= 0) if settings.causal else near


def spans(seen: torch.Tensor) -> torch.Tensor:
    """For booleans [..., columns], the first true column and the one after the last: [..., 2].

    Kernels walk only that span, so causal, padded and packed masks cost what they leave visible.
    """
    columns = seen.shape[-1]
    index = torch.arange(columns, dtype=torch.int32, device=seen.device)
    begin = torch.where(seen, index, columns).amin(-1)
    end = torch.where(seen, index + 1, 0).amax(-1)
    return torch.stack([begin, end], -1)
