"""Sums, means, norms, distances and running sums."""

from typing import Any

import torch

from torch_xla_triton.aten import scans
from torch_xla_triton.dispatch import Stage, declare, decompose, override, take_standard_gradient
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

declare(
    """all any count_nonzero cumprod cumsum dist _euclidean_dist _cdist_backward _cdist_forward
    linalg_vector_norm logsumexp mean nansum norm pdist _pdist_forward prod renorm std
    std_mean sum trace var var_mean""",
    layout="row_major",
)
declare("sum mean prod prod.dim_int", widen=True)
declare(
    """sum.dim_IntList mean.dim prod.dim_int all.dim any.dim std.correction var.correction
    std_mean.correction var_mean.correction""",
    scalars="self",
)
declare("all all.dim any any.dim count_nonzero cumsum sum sum.dim_IntList", known="arithmetic")
declare("sum", complex="single_precision")
declare(
    """sum sum.dim_IntList sum.dim_DimnameList cumsum cumsum.dimname cumprod cumprod.dimname
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord""",
    autocast="float32_by_default",
)
declare(
    """norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity dist pdist renorm logsumexp""",
    autocast="float32",
)
decompose(
    "logsumexp",
    cause="torch_xla gives NaN for a row of minus infinity.",
    promote="float",
    scalars="self",
)
take_standard_gradient("std std.dim")


@override(
    """sum.dim_IntList mean.dim std.correction var.correction std_mean.correction
    var_mean.correction""",
    Stage.REPAIR,
    widen=True,
)
def _over_dimensions(
    kernel: Function, tensor: torch.Tensor, dim: list[int] | None = None, *args: Any, **kwargs: Any
) -> Any:
    """An empty list of dimensions means all of them. torch_xla reduces none."""
    return kernel(tensor, dim or None, *args, **kwargs)


@override("all.dims any.dims", Stage.REWRITE)
def _over_no_dimension(
    tensor: torch.Tensor, dim: list[int] | None = None, *_: Any, **__: Any
) -> Any:
    """Here an empty list means none of them. torch_xla then holds a uint8 result as booleans."""
    if dim is None or dim or tensor.dtype is not torch.uint8:
        return NotImplemented
    return (tensor != 0).to(torch.uint8)


@override("cumsum cumprod", Stage.REPAIR, widen=True, scalars="self")
def _accumulate(
    kernel: Function, tensor: torch.Tensor, dim: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """torch_xla keeps a narrow integer type, which overflows."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    dtype = dtype or (torch.int64 if is_integer else tensor.dtype)
    if tensor.dim() and not tensor.size(dim):  # XLA refuses an empty window.
        return tensor.to(dtype, copy=True)
    return kernel(tensor.to(dtype), dim, dtype=dtype)


@override("cumprod", Stage.ACCELERATE)
def _cumprod(kernel: Function, tensor: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """torch_xla would run it on the CPU for int64, which is the dtype for a mask."""
    if dtype is not torch.int64:
        return kernel(tensor, dim, dtype=dtype)
    return storage.on_wrappers(scans.scan, tensor, dim, torch.mul)


@override("trace", Stage.IMPLEMENT, autocast="nothing")
def _trace(matrix: torch.Tensor) -> torch.Tensor:
    """torch_xla keeps a narrow integer type, which overflows."""
    if matrix.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {matrix.dim()}")
    return matrix.diagonal().sum()


@override("count_nonzero count_nonzero.dim_IntList", Stage.IMPLEMENT)
def _count_nonzero(tensor: torch.Tensor, dim: int | list[int] | None = None) -> torch.Tensor:
    """torch_xla gives the count the dtype of the input."""
    return (tensor != 0).sum(dim)


@override("linalg_vector_norm", Stage.REPAIR, widen=True)
def _vector_norm(
    kernel: Function,
    tensor: torch.Tensor,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """torch_xla puts the orders 0 and minus infinity into the formula for the others."""
    if order not in (0, -torch.inf):
        return kernel(tensor, order, dim or None, keepdim, dtype=dtype)
    sizes = tensor.to(dtype or tensor.dtype).abs()
    if order == 0:
        return (sizes != 0).sum(dim, keepdim).to(sizes.dtype)
    return sizes.amin(dim or (), keepdim)


@override(
    "norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype", Stage.IMPLEMENT
)
def _norm(
    tensor: torch.Tensor,
    order: float | None = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`torch.norm` calls this older operator on XLA, which has the faults of the vector norm."""
    return torch.linalg.vector_norm(
        tensor, 2 if order is None else order, dim or None, keepdim, dtype=dtype
    )


@override("pdist", Stage.REWRITE)
@override("_pdist_forward", Stage.IMPLEMENT)
def _pairwise_distances(tensor: torch.Tensor, order: float = 2) -> torch.Tensor:
    """torch_xla puts the order 0 into the formula for the others."""
    if order < 0:
        raise RuntimeError(f"pdist needs a p that is not negative, not {order}.")
    first, second = torch.triu_indices(len(tensor), len(tensor), 1, device="cpu").to(tensor.device)
    differences = tensor[first] - tensor[second]
    distances = torch.linalg.vector_norm(differences, order, 1)
    return distances if order else distances.masked_fill(differences.isnan().any(1), torch.nan)


@override("_cdist_forward", Stage.REPAIR)
def _distances(
    kernel: Function, first: torch.Tensor, second: torch.Tensor, order: float, *args: Any
) -> torch.Tensor:
    """torch_xla does not broadcast batches, and mishandles NaNs at the orders 0 and infinity."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    expanded = (torch.expand_copy(each, (*batch, *each.shape[-2:])) for each in (first, second))
    distances = kernel(*expanded, order, *args)  # This also checks the arguments.
    if order not in (0, torch.inf) or not first.shape[-1]:
        return distances
    differences = torch.unsqueeze_copy(first, -2) - torch.unsqueeze_copy(second, -3)
    if order == 0:
        return distances.masked_fill(differences.isnan().any(-1), torch.nan)
    return differences.abs().masked_fill(differences.isnan(), 0).amax(-1)


@override("_cdist_backward", Stage.IMPLEMENT)
@as_node
def _distances_backward(
    grad: torch.Tensor, first: torch.Tensor, second: torch.Tensor, order: float, norms: torch.Tensor
) -> torch.Tensor:
    """torch_xla would run it on the CPU."""
    gaps, norms = first.unsqueeze(-2) - second.unsqueeze(-3), norms[..., None]
    if order == 0:
        slopes = torch.zeros_like(gaps)
    elif order == 1:
        slopes = gaps.sign()
    elif order == torch.inf:
        slopes = gaps.sign() * (gaps.abs() == norms)
    else:
        slopes = gaps / norms if order == 2 else gaps.sign() * (gaps.abs() / norms) ** (order - 1)
        slopes = slopes.masked_fill((norms == 0) | (gaps == 0), 0)
    return (slopes * grad[..., None]).sum(-2)
