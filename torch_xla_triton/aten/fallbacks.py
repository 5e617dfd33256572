"""torch_xla 2.9 runs every operator that it has no kernel for on the CPU.

That cuts the graph and copies the tensors both ways. PyTorch can write most of those operators in
terms of ones that torch_xla has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd

from torch_xla_triton import dispatch

Function = Callable[..., Any]

_aten = torch.ops.aten
_KEYS_THAT_SERVE_XLA = ("XLA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
# Their kernels for all devices call a variant that falls back.
_BUILT_ON_THE_CPU = ("complex", "polar")
# Operators that PyTorch's core set keeps whole, though it can decompose them.
_ALSO_DECOMPOSED = ("addmv", "round.decimals")


def _histc(tensor: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> torch.Tensor:
    if bins <= 0 or min > max:
        raise RuntimeError(f"histc needs bins > 0 and min <= max, not {bins}, {min} and {max}")
    values = tensor.flatten()
    if tensor.is_floating_point():
        values = values.to(torch.promote_types(tensor.dtype, torch.float32))
    else:
        values = values.long()
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and values.numel():
        low, high = values.min(), values.max()
    is_point = (low == high).to(values.dtype)
    low, high = low - is_point, high + is_point
    scaled = (values - low) * bins
    index = scaled / (high - low) if tensor.is_floating_point() else scaled // (high - low)
    index = index.long().clamp(0, bins - 1)
    counted = ((values >= low) & (values <= high)).int()
    return counted.new_zeros(bins).index_add(0, index, counted).to(tensor.dtype)


def _unfold(tensor: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    if tensor.dim() == 0:
        return tensor.view(1)[:size].clone()
    dim %= tensor.dim()
    starts = torch.arange(0, tensor.shape[dim] - size + 1, step, device=tensor.device)
    index = starts[:, None] + torch.arange(size, device=tensor.device)
    windows = tensor.index_select(dim, index.flatten()).unflatten(dim, index.shape)
    return windows.movedim(dim + 1, -1)


def _as_float(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor * 1.0


def _complex(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def scaled_addmm(
    kernel: Function,
    bias: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor:
    if beta == alpha == 1:
        return kernel(bias, left, right)
    product = left @ right * alpha
    return product + bias * beta if beta else product


def add_primitive_cast() -> None:
    """Some decompositions cast with a primitive whose own kernel cannot be functionalized."""
    torch.library.impl(
        "prims::convert_element_type", "XLA", lambda tensor, dtype: tensor.to(dtype, copy=True)
    )


def missing_kernels() -> dict[str, Function]:
    """By the operator's name."""
    table: dict[Any, Function] = {
        **_core_aten_decompositions_post_autograd(),
        **{dispatch.find(name): dispatch.decomposition(name) for name in _ALSO_DECOMPOSED},
        _aten.complex.default: _complex,
        _aten.exp2.default: lambda tensor: 2.0 ** _as_float(tensor),
        _aten.histc.default: _histc,
        _aten.polar.default: lambda size, angle: _complex(size * angle.cos(), size * angle.sin()),
        _aten.unfold_copy.default: _unfold,
    }
    return {
        name: function
        for operator, function in table.items()
        if isinstance(operator, torch._ops.OpOverload)
        and operator.namespace == "aten"
        and not (operator._schema.is_mutable or operator.is_view)
        and torch._C._dispatch_has_kernel(operator.name())
        and (name := operator.name().removeprefix("aten::"))
        and (
            name in _BUILT_ON_THE_CPU
            or not any(dispatch.has_kernel(name, key) for key in _KEYS_THAT_SERVE_XLA)
        )
    }
