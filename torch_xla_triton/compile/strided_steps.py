"""`as_strided` in a compiled graph. A node's values are row-major, so the layout is rebuilt."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense

from torch_xla_triton.tensors import geometry

_aten = torch.ops.aten
_STRIDED = {
    _aten.as_strided.default,
    _aten.as_strided_copy.default,
    _aten.as_strided_scatter.default,
}


def function_of(step: Any) -> Callable[..., Any]:
    """What to call for an FX node, on lazy tensors."""
    example = step.args[0].meta.get("val") if step.target in _STRIDED else None
    if example is None or example.device.type != "xla":
        return step.target
    if not is_non_overlapping_and_dense(example):
        raise NotImplementedError(
            "torch.compile on XLA cannot take as_strided of a view with gaps. Use its base."
        )
    order, start = geometry.memory_order(example), int(example.storage_offset())

    def memory(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(order).clone(memory_format=torch.contiguous_format)

    def take(tensor: torch.Tensor, size: Any, stride: Any, offset: int | None = None) -> Any:
        return memory(tensor).as_strided(size, stride, 0 if offset is None else offset - start)

    def put(
        tensor: torch.Tensor, new: Any, size: Any, stride: Any, offset: int | None = None
    ) -> Any:
        offset = 0 if offset is None else offset - start
        changed = memory(tensor).as_strided_scatter(new, size, stride, offset)
        return changed.permute([order.index(dim) for dim in range(tensor.dim())])

    return put if step.target is _aten.as_strided_scatter.default else take
