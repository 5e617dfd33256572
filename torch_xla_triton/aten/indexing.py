"""Reading and writing elements by their indices. scatters.py has `scatter` and its relatives.

assertions.py checks their ranges.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.aten.argument_checks import check_values
from torch_xla_triton.dispatch import Stage, declare, override, widening
from torch_xla_triton.patching import Function
from torch_xla_triton.runtime import cuts
from torch_xla_triton.xla import graph_hashes, xlac

Indices = Sequence[torch.Tensor | None]

declare(
    """embedding embedding_dense_backward gather index_add index_copy index_select masked_scatter
    masked_select take""",
    layout="row_major",
)
declare("index_fill index_put put", layout="like_input")
declare("index", layout="meta")
declare("nonzero", layout="always_unknown")
declare("gather index index_put_ index_select", complex="single_precision")
declare("embedding_dense_backward index_add", widen=True)
declare("index_select index_fill.int_Scalar index_fill.int_Tensor", scalars="self")
declare("gather", scalars="index")
declare("index_put", autocast="widest")
declare("index_copy index_copy.dimname", autocast="nothing")


def _as_positions(tensor: torch.Tensor, indices: Indices) -> Indices:
    """Turns masks and int32 indices into int64 positions.

    torch_xla would hold the GIL while it reads a mask, and cannot join int32 with int64.
    """
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8) or not index.dim():
            positions.append(index if index is None or index.is_floating_point() else index.long())
        elif index.shape == tensor.shape[len(positions) :][: index.dim()]:
            positions += index.nonzero(as_tuple=True)
        else:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the"
                f" indexed tensor {list(tensor.shape)} at index {len(positions)}"
            )
    return positions


@override("masked_select", Stage.ACCELERATE)
def _counted(kernel: Function, *args: Any) -> torch.Tensor:
    """A mask's next count would compile the model around it again. See Note [Cuts]."""
    return cuts.mark_count(kernel(*args))


@override("nonzero", Stage.ACCELERATE)
def _found_on_the_host(kernel: Function, mask: torch.Tensor) -> torch.Tensor:
    """A mask such as `labels != -100` need not be waited for. See Note [Known values]."""
    if (known := _tensors.known_value(mask)) is None:
        return _counted(kernel, mask)
    return cuts.mark_count(xlac.upload(known.nonzero().contiguous(), mask.device))


def _on_its_own(index: torch.Tensor) -> torch.Tensor:
    """A copy, since torch_xla aborts on an index whose node has other results too."""
    return torch.view_copy(index, index.shape)


@override("index_select", Stage.REPAIR)
def _with_index(
    kernel: Function,
    tensor: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    *args: Any,
    **options: Any,
) -> torch.Tensor:
    """torch_xla ends the process if the index is one of several results, as that of `sort` is."""
    return kernel(tensor, dim, _on_its_own(index), *args, **options)


@override("gather", Stage.REPAIR)
def _gather(
    kernel: Function, tensor: torch.Tensor, dim: int, index: torch.Tensor, **options: Any
) -> torch.Tensor:
    """torch_xla fails on an empty index, and ends the process as for `index_select`."""
    if not index.numel():
        return tensor.new_zeros(index.shape)
    return kernel(tensor, dim, _on_its_own(index), **options)


@override("index_fill.int_Tensor", Stage.REWRITE)
def _fill_with_gradient(x: torch.Tensor, dim: int, index: torch.Tensor, value: torch.Tensor) -> Any:
    """The gradient of `value` calls `unique`, whose size the CPU has to find."""
    if not x.dim() and not value.dim():  # The rule `scalars` would give both a dimension.
        return x.view(1).index_fill(dim, index, value).view(()).clone()
    if not (value.requires_grad and x.dim() and x.is_floating_point()) or value.dim():
        return NotImplemented
    is_filled = x.new_zeros(x.size(dim), dtype=torch.bool).index_fill(0, index, True)
    is_filled = is_filled.view(x.size(dim), *[1] * (x.dim() - 1 - dim % x.dim()))
    return x.clone().copy_(torch.where(is_filled, value.to(x.device, x.dtype), x))


@override("index_fill_.int_Scalar index_fill_.int_Tensor", Stage.REPAIR)
def _index_fill(
    kernel: Function, tensor: torch.Tensor, dim: int, index: torch.Tensor, value: Any
) -> torch.Tensor:
    """torch_xla skips an index that counts from the end."""
    size = tensor.size(dim) if tensor.dim() else 1
    return _with_index(kernel, tensor, dim, torch.where(index < 0, index + size, index), value)


@override("index_add index_copy", Stage.REPAIR, with_name=True, scalars="self")
def _write(
    name: str, kernel: Function, tensor: torch.Tensor, dim: int, *args: Any, **options: Any
) -> torch.Tensor:
    """torch_xla leaves the dimension out of the graph's hash."""
    with graph_hashes.hashing(f"aten::{name}", dim):
        return _with_index(kernel, tensor, dim, *args, **options)


def _filled(
    tensor: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool
) -> torch.Tensor | None:
    """The result of `tensor[mask] = values`, if all that the mask selects get the same values."""
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(used) != 1 or used[0][1].dtype is not torch.bool or values.dtype != tensor.dtype:
        return None
    [(dim, mask)] = used
    rest = tensor.shape[dim + mask.dim() :]
    shape = values.shape[max(values.dim() - len(rest), 0) :]
    fits = mask.dim() and mask.shape == tensor.shape[dim : dim + mask.dim()]
    if not fits or shape.numel() != values.numel() or not tensor.numel():
        return None
    values = torch.expand_copy(torch.view_copy(values.to(tensor.device), shape), rest)
    mask = torch.view_copy(mask.to(tensor.device), [*mask.shape, *[1] * len(rest)])
    return torch.where(mask, tensor + values if accumulate else values, tensor)


@override("index_put_ _index_put_impl_", Stage.REPAIR)
def _index_put(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    indices: Any,
    values: torch.Tensor,
    accumulate: bool = False,
    *unsafe: bool,
) -> torch.Tensor:
    """The gradient of `tensor[indices]` adds up here, which torch_xla would do in 16 bits. For
    `tensor[mask] = 0`, it would find the mask's positions on the CPU.
    """
    if (filled := _filled(tensor, indices, values, accumulate)) is not None:
        return tensor.copy_(filled)
    has_mask = any(index is not None and index.itemsize == 1 for index in indices)
    indices = _as_positions(tensor, indices)
    if has_mask:
        check_values(tensor, indices, values)
    if not accumulate or tensor.dtype not in widening.NARROW:
        return kernel(tensor, indices, values, accumulate, *unsafe)
    return tensor.copy_(kernel(tensor.float(), indices, values.float(), True, *unsafe))


@override("masked_scatter", Stage.REPAIR, check=True, scalars="self")
def _masked_scatter(
    kernel: Function, tensor: torch.Tensor, mask: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    """torch_xla fails on a source that is larger than its destination, and does not broadcast."""
    shape = torch.broadcast_shapes(tensor.shape, mask.shape)
    if source.numel() > shape.numel():
        source = torch.slice_copy(torch.view_copy(source, [-1]), 0, 0, shape.numel())
    if tensor.shape != shape:
        tensor = torch.expand_copy(tensor, shape)
    return kernel(tensor, torch.expand_copy(mask, shape), source)


@override("embedding", Stage.REPAIR)
def _embedding(
    kernel: Function, weight: torch.Tensor, indices: torch.Tensor, *args: Any
) -> torch.Tensor:
    """torch_xla ends the process if the index is one of several results, as that of `sort` is."""
    return kernel(weight, _on_its_own(indices) if indices.dim() == 1 else indices, *args)


@override("index.Tensor", Stage.REPAIR)
def _index(kernel: Function, tensor: torch.Tensor, indices: Indices) -> torch.Tensor:
    """torch_xla would hold the GIL while it reads a mask, and cannot join int32 with int64."""
    return kernel(tensor, _as_positions(tensor, indices))
