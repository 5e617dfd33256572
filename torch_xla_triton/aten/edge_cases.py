"""Shapes and dtypes that some of torch_xla 2.9's operators do not expect.

- `roll` of an empty tensor divides by zero, which ends the process. So does a convolution with an
  empty weight. `repeat` by 0 fails.
- `clamp_min` and `clamp_max` do not broadcast.
- `isneginf` is true of False.
- `inv_ex` gives a status for each element, not for each matrix, and always says that it succeeded.
- `masked_scatter` fails on a source that is larger than its destination.
- `cdist` does not broadcast its batches, and treats NaNs differently with a `p` of 0 or infinity.
- A convolution's bias of a wider dtype widens the result.
- `lu_unpack` runs the CPU's kernel, which writes out of bounds if the pivots do not fit.
- Reflection and replication do not take the negative padding that crops.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton import dispatch

Function = Callable[..., Any]

PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]
# Each overload of `matrix_rank`, and the one with `out=`.
RANKS = {
    f"linalg_matrix_rank.{plain}": f"linalg_matrix_rank.{with_out}"
    for plain, with_out in [
        ("default", "out"),
        ("tol_tensor", "out_tol_tensor"),
        ("atol_rtol_float", "atol_rtol_float_out"),
        ("atol_rtol_tensor", "atol_rtol_tensor_out"),
    ]
}
# Likewise, for the operators that fill a list of tensors.
SPLITS = {
    "unbind_copy.int": "unbind_copy.int_out",
    "split_copy.Tensor": "split_copy.Tensor_out",
    "split_with_sizes_copy": "split_with_sizes_copy.out",
}


def count_pieces(
    overload: str, tensor: torch.Tensor, *args: Any, out: Sequence[torch.Tensor], **options: Any
) -> Any:
    """Functionalization would read past the end of the shorter list."""
    pieces = dispatch.find(overload)(torch.empty(tensor.shape, device="meta"), *args, **options)
    if len(pieces) != len(out):
        raise RuntimeError(f"{overload} gives {len(pieces)} tensors, but `out` has {len(out)}.")
    return NotImplemented


def rank_into(overload: str, *args: Any, out: torch.Tensor, **options: Any) -> torch.Tensor:
    """For a functionalized tensor, PyTorch's own kernel leaves `out` as it was."""
    ranks = dispatch.find(overload)(*args, **options)
    return out.resize_(ranks.shape).copy_(ranks)


def pad_or_crop(name: str, tensor: torch.Tensor, padding: Sequence[int]) -> Any:
    if all(size >= 0 for size in padding):
        return NotImplemented
    # The decomposition does not check its arguments.
    dispatch.find(name)(torch.empty(tensor.shape, device="meta"), padding)
    return dispatch.decomposition(name)(tensor, padding)


def _distances(
    kernel: Function, first: torch.Tensor, second: torch.Tensor, order: float, *args: Any
) -> torch.Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    expanded = (torch.expand_copy(each, (*batch, *each.shape[-2:])) for each in (first, second))
    distances = kernel(*expanded, order, *args)  # This also checks the arguments.
    if order not in (0, torch.inf) or not first.shape[-1]:
        return distances
    differences = torch.unsqueeze_copy(first, -2) - torch.unsqueeze_copy(second, -3)
    if order == 0:
        return distances.masked_fill(differences.isnan().any(-1), torch.nan)
    return differences.abs().masked_fill(differences.isnan(), 0).amax(-1)


def _unpack_factors(
    kernel: Function,
    factors: torch.Tensor,
    pivots: torch.Tensor,
    unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> Any:
    if unpack_pivots and factors.dim() >= 2:
        shape = [*factors.shape[:-2], min(factors.shape[-2:])]
        if [*pivots.shape] != shape:
            raise RuntimeError(f"lu_unpack needs pivots of shape {shape}, not {[*pivots.shape]}.")
    return kernel(factors, pivots, unpack_data, unpack_pivots)


def _roll(kernel: Function, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    return kernel(tensor, *args) if tensor.numel() else tensor.clone()


def _repeat(kernel: Function, tensor: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    if all(counts):
        return kernel(tensor, counts)
    return tensor.new_zeros(torch.empty(tensor.shape, device="meta").repeat(counts).shape)


def _convolution(
    kernel: Function,
    image: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *args: Any,
) -> torch.Tensor:
    if not weight.numel():
        raise RuntimeError(f"A convolution cannot have a weight of shape {[*weight.shape]}.")
    if bias is not None and bias.dtype is not image.dtype:
        bias = bias.to(image.dtype)
    return kernel(image, weight, bias, *args)


def _masked_scatter(
    kernel: Function, tensor: torch.Tensor, mask: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    shape = torch.broadcast_shapes(tensor.shape, mask.shape)
    if source.numel() > shape.numel():
        source = torch.slice_copy(torch.view_copy(source, [-1]), 0, 0, shape.numel())
    if tensor.shape != shape:
        tensor = torch.expand_copy(tensor, shape)
    return kernel(tensor, torch.expand_copy(mask, shape), source)


def _is_minus_infinity(kernel: Function, tensor: torch.Tensor) -> torch.Tensor:
    return kernel(tensor if tensor.is_floating_point() else tensor.float())


def _inverse(kernel: Function, matrices: torch.Tensor, **options: Any) -> Any:
    inverse = kernel(matrices, **options)[0]
    # As on CUDA, a NaN in the input is no error. The status does not say which pivot was zero.
    is_finite, was_finite = (each.isfinite().all((-2, -1)) for each in (inverse, matrices))
    return inverse, (was_finite & ~is_finite).int()


# By the operator's name.
WRAPPERS: dict[str, Function] = {
    "roll": _roll,
    "repeat": _repeat,
    "masked_scatter": _masked_scatter,
    "convolution_overrideable": _convolution,
    "clamp_min.Tensor": lambda _, tensor, limit: torch.maximum(tensor, limit),
    "clamp_max.Tensor": lambda _, tensor, limit: torch.minimum(tensor, limit),
    "_cdist_forward": _distances,
    "lu_unpack": _unpack_factors,
    "isneginf": _is_minus_infinity,
    "linalg_inv_ex": _inverse,
}
