"""`as_strided`, as slices and reshapes wherever those can do it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from torch_xla_triton.dispatch import Stage, kernels, override
from torch_xla_triton.tensors import geometry, storage
from torch_xla_triton.xla import checks

Dimensions = list[tuple[int, int]]


def _nested(size: Sequence[int], stride: Sequence[int]) -> list[int] | None:
    """The dimensions that move, outermost first. None if a step of one ends inside the next."""
    moving = [dim for dim in range(len(size)) if size[dim] > 1 and stride[dim]]
    moving.sort(key=lambda dim: stride[dim])
    reach = 0
    for dim in moving:
        if stride[dim] <= reach:
            return None
        reach += stride[dim] * (size[dim] - 1)
    return moving[::-1]


def _positions(
    size: Sequence[int], stride: Sequence[int], offset: int, device: Any
) -> torch.Tensor:
    positions = torch.full((), offset, device=device)
    for length, step in zip(size, stride, strict=True):
        positions = positions[..., None] + torch.arange(length, device=device) * step
    return positions


def _rows(memory: torch.Tensor, length: int, step: int) -> torch.Tensor:
    """The last dimension, cut into `length` rows. The last row may lack its gap."""
    missing = length * step - memory.shape[-1]
    whole = pad(memory, (0, missing)) if missing > 0 else memory[..., : length * step]
    return whole.unflatten(-1, (length, step))


def _check_bounds(count: int, size: Sequence[int], stride: Sequence[int], offset: int) -> None:
    last = offset + sum(step * (length - 1) for length, step in zip(size, stride, strict=True))
    if not 0 <= offset <= last < count:
        raise RuntimeError(
            f"as_strided: size {size} and stride {stride} reach from element {offset} to {last}"
            f" of a tensor that has {count}."
        )


@override("as_strided_copy", Stage.IMPLEMENT, layout="row_major")
def _take(
    base: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> torch.Tensor:
    """torch_xla puts an index of every element into the graph."""
    if not math.prod(size):
        return base.new_zeros(size)
    _check_bounds(base.numel(), size, stride, offset or 0)
    moving = _nested(size, stride)
    if moving is None:
        with checks.off():
            return base.flatten()[_positions(size, stride, offset or 0, base.device)]
    part = base.flatten()[offset or 0 :]
    for dim in moving:
        part = _rows(part, size[dim], stride[dim])
    part = part[..., 0].permute([moving.index(dim) for dim in sorted(moving)])
    kept = [length if dim in moving else 1 for dim, length in enumerate(size)]
    # The result must not alias the base, even if it covers all of it.
    return part.view(kept).expand(size).clone()


def _with_part(memory: torch.Tensor, part: torch.Tensor, dimensions: Dimensions) -> torch.Tensor:
    """`memory`, with `part` at the start of its last dimension."""
    if not dimensions:
        return memory.select_scatter(part, -1, 0)
    rows = _with_part(_rows(memory, *dimensions[0]), part, dimensions[1:]).flatten(-2)
    count = min(memory.shape[-1], rows.shape[-1])
    return memory.slice_scatter(rows[..., :count], -1, 0, count)


@override("as_strided_scatter", Stage.IMPLEMENT, layout="row_major", complex="always")
def _put(
    base: torch.Tensor,
    source: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    """torch_xla takes the base's shape for the view's, and so misplaces the write."""
    if not math.prod(size):
        return base.clone()
    _check_bounds(base.numel(), size, stride, offset := offset or 0)
    memory, moving = base.flatten(), _nested(size, stride)
    if moving is None:
        positions = _positions(size, stride, offset, base.device).flatten()
        with checks.off():
            return memory.index_put((positions,), source.flatten()).view(base.shape)
    # Of the elements that share a place, any may win.
    part = source[tuple(slice(None) if dim in moving else 0 for dim in range(len(size)))]
    part = part.permute([sorted(moving).index(dim) for dim in moving])
    tail = _with_part(memory[offset:], part, [(size[dim], stride[dim]) for dim in moving])
    return memory.slice_scatter(tail, 0, offset).view(base.shape)


@override("as_strided_copy", Stage.ALIASES)
def _take_from_memory(kernel: Callable[..., Any], tensor: torch.Tensor, *where: Any) -> Any:
    """The strides refer to the tensor's storage, which XLA's row-major value is not."""
    if not storage.is_lazy(tensor):
        return kernel(tensor, *where)
    return tensor.as_strided(*where).clone(memory_format=torch.contiguous_format)


@override("as_strided_scatter", Stage.ALIASES)
def _put_in_memory(
    kernel: Callable[..., Any], tensor: torch.Tensor, source: torch.Tensor, *where: Any
) -> Any:
    """The strides refer to the tensor's storage, which XLA's row-major value is not."""
    if not storage.is_lazy(tensor):
        return kernel(tensor, source, *where)
    memory = storage.memory_of(tensor).clone()
    copy = memory if storage.is_like_base(tensor) else geometry.same_view(memory, tensor)
    storage.overwrite(copy.as_strided(*where), source.to(tensor.dtype))
    return copy


@override("as_strided_", Stage.REPAIR, complex="always")
def _restride(kernel: Callable[..., Any], tensor: torch.Tensor, *where: Any) -> torch.Tensor:
    """AOTAutograd repeats each in-place view, such as `t_`, on a stand-in that has no value.

    torch_xla would copy that to the CPU, and end the process. Only its sizes and strides change.
    """
    if not storage.is_traced(tensor):
        return kernel(tensor, *where)
    return kernels.kernel_of("as_strided_", "CPU")(kernels.key_set("CPU"), tensor, *where)
