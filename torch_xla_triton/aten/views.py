"""Views, their copies, and writes through them. `as_strided` has a file of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.tensors import addresses, storage
from torch_xla_triton.xla import checks, instructions

declare(
    """alias_copy _conj_copy detach_copy diagonal_backward diagonal_copy expand_copy narrow_copy
    _neg_view_copy permute_copy _reshape_copy select_backward select_copy slice_backward slice_copy
    split_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_backward
    unfold_copy unsafe_split unsafe_split_with_sizes _unsafe_view unsqueeze_copy
    view_as_complex_copy view_as_real_copy view_copy""",
    layout="row_major",
)
declare("diagonal_scatter select_scatter slice_scatter", layout="like_input", complex="always")
declare("expand_copy permute_copy select_copy.int slice_copy.Tensor view_copy", known="move")
declare("_unsafe_view", known="arithmetic", complex="always")


def _clamped(tensor: torch.Tensor, dim: int, *bounds: int | None) -> list[int | None]:
    if not storage.is_lazy(tensor):
        return list(bounds)
    return [0 if bound is not None and bound < -tensor.shape[dim] else bound for bound in bounds]


@override("slice_copy.Tensor", Stage.ALIASES)
def _slice(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> torch.Tensor:
    """torch_xla refuses a bound below minus the size, which Python clamps."""
    return kernel(tensor, dim, *_clamped(tensor, dim, start, end), step)


@override("slice_scatter slice_scatter.out", Stage.ALIASES)
def _write_slice(
    kernel: Callable[..., Any],
    tensor: torch.Tensor,
    source: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    **out: torch.Tensor,
) -> torch.Tensor:
    """torch_xla refuses a bound below minus the size, and does not cast the source."""
    if source.dtype is not tensor.dtype and storage.is_lazy(tensor):
        source = source.to(tensor.dtype)
    return kernel(tensor, source, dim, *_clamped(tensor, dim, start, end), step, **out)


def _flattened(
    tensor: torch.Tensor, offset: int, dim1: int, dim2: int
) -> tuple[torch.Tensor, slice]:
    """The matrices, each as a row in the last dimension, and where the diagonal is in a row."""
    rows, columns = tensor.shape[dim1], tensor.shape[dim2]
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset >= 0 else -offset * columns
    where = slice(start, start + (length - 1) * (columns + 1) + 1, columns + 1)
    return tensor.movedim((dim1, dim2), (-2, -1)).flatten(-2), where if length else slice(0, 0)


@override("diagonal diagonal_copy", Stage.IMPLEMENT)
def _diagonal(tensor: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    """torch_xla's `BuildDiagonal` mixes up the other dimensions if there are more than two."""
    flat, where = _flattened(tensor, offset, dim1, dim2)
    return flat[..., where]


@override("diagonal_scatter", Stage.IMPLEMENT)
def _write_diagonal(
    tensor: torch.Tensor, source: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> torch.Tensor:
    """torch_xla mixes up the other dimensions if there are more than two."""
    flat, where = _flattened(tensor, offset, dim1, dim2)
    flat = flat.clone()
    flat[..., where] = source
    matrices = flat.unflatten(-1, (tensor.shape[dim1], tensor.shape[dim2]))
    return matrices.movedim((-2, -1), (dim1, dim2))


@override("view_copy.dtype", Stage.IMPLEMENT)
def _view_as_type(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch_xla takes `view(dtype)` on the CPU, which runs the graph."""
    sizes = list(tensor.shape)
    if dtype.itemsize != tensor.itemsize:
        sizes[-1] = sizes[-1] * tensor.itemsize // dtype.itemsize
    if not tensor.numel():
        return tensor.new_zeros(sizes, dtype=dtype)
    # XLA has no bits for complex numbers and booleans.
    if tensor.is_complex():
        tensor = torch.view_as_real_copy(tensor)
    elif tensor.dtype == torch.bool:
        tensor = tensor.to(torch.uint8)
    if dtype.is_complex:
        return torch.view_as_complex_copy(
            instructions.reinterpret(tensor, dtype.to_real()).view(*sizes, 2)
        )
    return (
        instructions.reinterpret(tensor, torch.uint8 if dtype == torch.bool else dtype)
        .view(sizes)
        .to(dtype)
    )


@override("squeeze_copy.dim squeeze_copy.dims", Stage.REWRITE)
def _squeeze(tensor: torch.Tensor, dims: Any) -> Any:
    """torch_xla refuses the dimension 0 of a tensor that has none, which PyTorch allows."""
    return NotImplemented if tensor.dim() else tensor.squeeze(dims).clone()


@override("unfold_copy", Stage.IMPLEMENT)
def _unfold(tensor: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    if tensor.dim() == 0:
        return tensor.view(1)[:size].clone()
    dim %= tensor.dim()
    starts = torch.arange(0, tensor.shape[dim] - size + 1, step, device=tensor.device)
    index = starts[:, None] + torch.arange(size, device=tensor.device)
    with checks.off():
        windows = tensor.index_select(dim, index.flatten()).unflatten(dim, index.shape)
    return windows.movedim(dim + 1, -1)


@override("unfold_backward", Stage.IMPLEMENT, complex="always")
@as_node
def _overlap_and_add(
    frames: torch.Tensor, shape: list[int], dim: int, size: int, step: int
) -> torch.Tensor:
    """PyTorch's definition scatters, which on a GPU adds in no fixed order."""
    if not shape or not frames.numel():
        return frames.view(shape).clone() if frames.numel() else frames.new_zeros(shape)
    dim, step = dim % len(shape), min(step, shape[dim])
    # Piece j of frame i lands at i + j steps. So each row is moved one piece further than the last.
    pieces = pad(frames.movedim(dim, -2), (0, -size % step)).unflatten(-1, (-1, step))
    rows, columns = sorted(pieces.shape[-3:-1])
    pieces = pieces if pieces.shape[-3] == rows else pieces.transpose(-3, -2)
    flat = pad(pieces, (0, 0, 0, rows)).flatten(-3)[..., : -rows * step]
    total = flat.unflatten(-1, (rows, (rows + columns - 1) * step)).sum(-2, dtype=frames.dtype)
    return pad(total, (0, shape[dim] - total.shape[-1])).movedim(-1, dim)


@override(
    "unbind_copy.int_out split_copy.Tensor_out split_with_sizes_copy.out",
    Stage.REWRITE,
    with_name=True,
)
def _count_pieces(
    name: str, tensor: torch.Tensor, *args: Any, out: Sequence[torch.Tensor], **options: Any
) -> Any:
    """If `out` has another length than the result, functionalization reads past the shorter."""
    plain = dispatch.find(name.removesuffix("_out").removesuffix(".out"))
    pieces = plain(torch.empty(tensor.shape, device="meta"), *args, **options)
    if len(pieces) != len(out):
        raise RuntimeError(f"{name} gives {len(pieces)} tensors, but `out` has {len(out)}.")
    return NotImplemented


@override("is_set_to", Stage.REWRITE)
def _is_set_to(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """torch_xla 2.9 compares copies on the CPU, which never share memory."""
    return (
        storage.is_lazy(tensor)
        and storage.is_lazy(other)
        and addresses.start_of_memory(tensor) == addresses.start_of_memory(other)
        and tensor.storage_offset() == other.storage_offset()
        and (tensor.shape, tensor.stride()) == (other.shape, other.stride())
    )
