"""NaNs, infinities and 8-bit floats, which several families of operators have to mind."""

import torch


def can_occur_in(tensor: torch.Tensor) -> bool:
    """Whether to mind NaNs and infinities in it. Most 8-bit floats have no infinity."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0


def is_float8(dtype: torch.dtype | None) -> bool:
    """torch_xla fails on a Python number, other than 0 and 1, that has to become a float8.

    It caches such numbers by a hash, and PyTorch's `TensorHash` knows no float8 type. So those
    operators work in float32, which holds every float8 value, and round their result.
    """
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def require_floats(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_floating_point():
        raise NotImplementedError(f"{name} is not implemented for {tensor.dtype}.")
