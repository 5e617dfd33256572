"""Joining, repeating, flipping, padding and masking whole tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import (
    Stage,
    declare,
    decompose,
    install_with,
    override,
    take_standard_gradient,
)
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

declare(
    """block_diag col2im diag_embed im2col reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward""",
    layout="row_major",
)
declare("cat stack flip", known="arithmetic", complex="single_precision")
declare("stack", layout="meta", autocast="nothing")
declare("flip", layout="like_input", scalars="self")
declare("rot90", layout="always_meta")
declare("tril triu", layout="row_major", check=True)
declare(
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d",
    autocast="nothing",
)
decompose(
    "_chunk_cat",
    cause="PyTorch's kernel for all devices takes views of bare values.",
    layout="row_major",
)
take_standard_gradient("diag")


@install_with("cat", Stage.PROMOTE, layout="common_format", autocast="nothing")
def _promote_concatenations(_: str) -> None:
    """torch_xla leaves the dtype, which an empty operand can decide, out of the graph's hash."""
    _tensors.promote_concatenations()


@override("roll", Stage.REPAIR, layout="row_major")
def _roll(kernel: Function, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    """For an empty tensor, torch_xla divides by zero, which ends the process."""
    return kernel(tensor, *args) if tensor.numel() else tensor.clone()


@override("repeat", Stage.REPAIR, layout="row_major", known="arithmetic")
def _repeat(kernel: Function, tensor: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    """torch_xla fails on a count of 0."""
    if all(counts):
        return kernel(tensor, counts)
    return tensor.new_zeros(torch.empty(tensor.shape, device="meta").repeat(counts).shape)


@override("constant_pad_nd", Stage.REPAIR, layout="input_format", known="move")
def _pad(kernel: Function, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    """torch_xla cannot make a float8 of a Python number."""
    if not special_values.is_float8(tensor.dtype):
        return kernel(tensor, *args)
    return kernel(tensor.float(), *args).to(tensor.dtype)


@override(
    """reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d""",
    Stage.REWRITE,
    with_name=True,
    layout="row_major",
)
def _pad_or_crop(name: str, tensor: torch.Tensor, padding: Sequence[int]) -> Any:
    """torch_xla does not take the negative padding that crops."""
    if all(size >= 0 for size in padding):
        return NotImplemented
    # The decomposition does not check its arguments.
    dispatch.find(name)(torch.empty(tensor.shape, device="meta"), padding)
    return dispatch.decomposition(name)(tensor, padding)


@override("_pack_padded_sequence", Stage.ALIASES)
def _pack(kernel: Callable[..., Any], padded: torch.Tensor, *args: Any) -> Any:
    """Functionalization wraps even the batch sizes, which are on the CPU. `nn.LSTM` reads their
    memory, and a wrapper has none.
    """
    data, batch_sizes = kernel(padded, *args)
    if storage.is_on_xla(padded) and storage.is_wrapper(batch_sizes):
        batch_sizes = torch._from_functional_tensor(batch_sizes)
    return data, batch_sizes
