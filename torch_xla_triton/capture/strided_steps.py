"""`as_strided` in a compiled graph, whose strides are those that a tensor would have on CUDA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense

from torch_xla_triton.tensors.geometry import strided_positions
from torch_xla_triton.tracing import traced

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
    return functools.partial(own, traced.memory_order(example), int(example.storage_offset()))


def _take(
    order: list[int],
    start: int,
    tensor: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    memory = tensor.permute(order).flatten()
    return memory[strided_positions(memory, size, stride, 0 if offset is None else offset - start)]


def _put(
    order: list[int],
    start: int,
    tensor: torch.Tensor,
    source: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    memory = tensor.permute(order)
    changed = memory.clone().as_strided_scatter(
        source, size, stride, 0 if offset is None else offset - start
    )
    return changed.permute([order.index(dim) for dim in range(tensor.dim())])


_FUNCTIONS: dict[Any, Any] = {
    _aten.as_strided.default: _take,
    _aten.as_strided_copy.default: _take,
    _aten.as_strided_scatter.default: _put,
}
