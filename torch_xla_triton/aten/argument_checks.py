"""The conditions that no trial of Note [Argument checks] finds, in PyTorch's words."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_expandable_to

from torch_xla_triton.dispatch import widening
from torch_xla_triton.dispatch.argument_checks import own_check


@own_check("native_batch_norm _native_batch_norm_legit _batch_norm_with_update")
def _check_channels(tensor: Tensor, *args: Any) -> bool:
    """The CPU's kernel would write past the end of statistics that are too short."""
    for name, each in zip(("weight", "bias", "running_mean", "running_var"), args, strict=False):
        if isinstance(each, Tensor) and each.numel() != (channels := tensor.size(1)):
            raise RuntimeError(f"{name} should contain {channels} elements not {each.numel()}")
    # Beside a 16-bit input, CUDA takes weights and statistics of different dtypes.
    return tensor.dtype in widening.NARROW


@own_check("convolution")
def _check_bias(tensor: Tensor, _weight: Tensor, bias: Tensor | None, *args: Any) -> None:
    """The CPU's kernel for a small transposed convolution takes a bias of any dtype."""
    _stride, _padding, _dilation, is_transposed, *_ = args
    if is_transposed and bias is not None and bias.dtype != tensor.dtype:
        raise RuntimeError(
            f"Input type ({tensor.dtype}) and bias type ({bias.dtype}) should be the same"
        )


@own_check("index_put index_put_ _index_put_impl_")
def check_values(tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Any) -> None:
    """A mask's count is not known here, so its indices come back once they are positions."""
    if values.numel() == 1 or any(x is not None and x.dtype.itemsize == 1 for x in indices):
        return
    used = {dim: index.shape for dim, index in enumerate(indices) if index is not None}
    if not used or len(indices) > tensor.dim():
        return
    try:
        chosen = torch.broadcast_shapes(*used.values())
    except RuntimeError:
        shapes = ", ".join(str([*shape]) for shape in used.values())
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    shape = [size for dim, size in enumerate(tensor.shape) if dim not in used]
    # Indices that are not next to each other put their dimensions first.
    place = min(used) if max(used) - min(used) + 1 == len(used) else 0
    shape[place:place] = chosen
    if not is_expandable_to(values.shape, shape):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {[*values.shape]} cannot be broadcast to"
            f" indexing result of shape {shape}"
        )


@own_check("linalg_ldl_solve")
def _has_pivots(*_: Any) -> bool:
    """With zeros as pivots, LAPACK would write outside its matrix. The true call is checked."""
    return True


@own_check("put put_")
def _check_put(tensor: Tensor, index: Tensor, source: Tensor, *_: Any) -> None:
    if index.numel() != source.numel():
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, but got"
            f" source.numel() = {source.numel()}, index.numel() = {index.numel()}"
        )


@own_check("multinomial")
def _check_classes(weights: Tensor, count: int, replacement: bool, *_: Any) -> None:
    if weights.dim() not in (1, 2):
        return
    if not replacement and count > weights.shape[-1]:
        raise RuntimeError(
            "cannot sample n_sample > prob_dist.size(-1) samples without replacement"
        )
    if weights.shape[-1] > 1 << 24:
        raise RuntimeError("number of categories cannot exceed 2^24")
