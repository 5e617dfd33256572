"""Stops a layout that suits one operator from spreading through the graph."""

import torch
import torch_xla

from torch_xla_triton.runtime import backend
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.custom_call import BUILT_IN, CustomCall


def in_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The same value, which XLA has to hold in row-major order at this point."""
    if not backend.current().on_gpu or torch_xla.runtime.is_spmd():
        return tensor
    array = Array(tuple(tensor.shape), tensor.dtype)
    call = CustomCall("LayoutConstraint", "in_rows", (array,), (array,), "", api_version=BUILT_IN)
    return call([tensor])[0]
