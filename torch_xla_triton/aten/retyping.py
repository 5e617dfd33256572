"""torch_xla 2.9 takes `view(dtype)` on the CPU, which runs the graph. XLA can do it in place."""

import torch

from torch_xla_triton.xla import bits


def view_as_type(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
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
        return torch.view_as_complex_copy(bits.reinterpret(tensor, dtype.to_real()).view(*sizes, 2))
    return (
        bits.reinterpret(tensor, torch.uint8 if dtype == torch.bool else dtype)
        .view(sizes)
        .to(dtype)
    )
