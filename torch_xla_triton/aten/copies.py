"""Copies, casts and reads. csrc/torch/read_kernels.cc has their layers in C++."""

from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import Stage, declare, install_with, override
from torch_xla_triton.patching import Function, at_init
from torch_xla_triton.tensors import storage

declare(
    "_copy_from _copy_from_and_resize lift _local_scalar_dense _to_cpu",
    layout="row_major",
    complex="always",
)
declare("clone copy _to_copy", layout="like_input", complex="always")
declare("copy_ _propagate_xla_data resize_ set_", complex="always")
declare("clone", known="move")


@install_with("_to_copy", Stage.NUMBERS, known="copy")
def _wrap_casts_to_bytes(_: str) -> None:
    """XLA clamps a float that uint8 cannot hold. On CUDA it wraps around."""
    _tensors.wrap_casts_to_bytes()


@override("lift_fresh_copy", Stage.IMPLEMENT, bare=True, layout="row_major")
def _lift(tensor: torch.Tensor) -> torch.Tensor:
    """This is a compiled `torch.tensor(...)`, for which torch_xla has no kernel."""
    return tensor.clone()


@override("copy", Stage.REPAIR)
def _copy(kernel: Function, destination: torch.Tensor, source: Any, *args: Any) -> torch.Tensor:
    """torch_xla writes the destination, shares the source's buffer, and casts by XLA's rules.

    Sharing is safe (see Note [Ownership]), but two tensors with one buffer are one parameter of the
    next graph, which would then differ from later ones. A `clone` gets its own at the next sync.
    """
    if not torch.is_tensor(source):  # `x.copy_(2.5)` reaches a Python kernel as a bare number.
        exact = torch.float64 if isinstance(source, float) else None
        source = torch.tensor(source, dtype=exact, device="cpu").to(destination.dtype)
    if destination.dtype == torch.uint8 and source.is_floating_point():
        source = source.long()
    if destination.dtype == torch.bool and source.is_complex():
        source = source.bool()
    # torch_xla broadcasts only a source that is on XLA. Any other would lend its own shape.
    is_plain_upload = not storage.is_on_xla(source) and source.shape == destination.shape
    if is_plain_upload or not storage.is_on_xla(destination):
        return kernel(destination, source, *args)
    return kernel(destination.clone(), source.to(destination.device), *args).clone()


@at_init()
def _add_primitive_cast() -> None:
    """Some decompositions cast with a primitive whose own kernel cannot be functionalized."""
    torch.library.impl(
        "prims::convert_element_type", "XLA", lambda tensor, dtype: tensor.to(dtype, copy=True)
    )
