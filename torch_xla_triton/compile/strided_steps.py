"""`as_strided` in a compiled graph. A node's values are row-major, so the layout is rebuilt."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense

from torch_xla_triton.tensors import geometry

_aten = torch.ops.aten


def function_of(step: Any) -> Callable[..., Any]:
    """What to call for an FX node, on lazy tensors."""
    own = _FUNCTIONS.get(step.target)
    example = step.args[0].meta.get("val") if own else None
    if own is None or example is None or example.device.type != "xla":
        return step.target
    if not is_non_overlapping_and_dense(example):
        raise NotImplementedError(
            "torch.compile on XLA cannot take as_strided of a view with gaps. Use its base."
        )
    return functools.partial(own, geometry.memory_order(example), int(example.storage_offset()))


def _take(
    order: list[int],
    start: int,
    tensor: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    return _memory(order, tensor).as_strided(size, stride, 0 if offset is None else offset - start)


def _put(
    order: list[int],
    start: int,
    tensor: torch.Tensor,
    source: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    changed = _memory(order, tensor).as_strided_scatter(
        source, size, stride, 0 if offset is None else offset - start
    )
    return changed.permute([order.index(dim) for dim in range(tensor.dim())])


def _memory(order: list[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(order).clone(memory_format=torch.contiguous_format)


_FUNCTIONS: dict[Any, Any] = {
    _aten.as_strided.default: _take,
    _aten.as_strided_copy.default: _take,
    _aten.as_strided_scatter.default: _put,
}
