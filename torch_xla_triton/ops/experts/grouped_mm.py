"""`torch._grouped_mm`: checks its arguments, and chooses among the kernels."""

import torch

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.ops.experts.kernels import grouped_outer, grouped_rows

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _problem(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor | None) -> str | None:
    if left.dtype != right.dtype or left.dtype not in _DTYPES:
        return f"its matrices must both be one of {_DTYPES}"
    if not {left.ndim, right.ndim} <= {2, 3} or left.shape[-1] != right.shape[-2]:
        return "its matrices must have two or three dimensions, and equal inner sizes"
    if (ends is None) != (left.ndim == right.ndim == 3):
        return "it takes `offs` exactly when a matrix has two dimensions"
    if ends is None:
        return None
    if (
        ends.ndim != 1
        or ends.dtype != torch.int32
        or not ends.device == left.device == right.device
    ):
        return "`offs` must be a vector of int32, on the device of both matrices"
    if any(matrix.ndim == 3 and matrix.shape[0] != ends.shape[0] for matrix in (left, right)):
        return f"`offs` has {len(ends)} groups"
    return None


def _by_rows(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    # XLA cancels the two transposes, where it would otherwise copy all the weights.
    _, by_row, by_column = right.stride()
    is_transposed = bool(by_row < by_column)
    return grouped_rows(left, right.mT if is_transposed else right, ends, is_transposed)


@override("_grouped_mm", Stage.ROUTE, layout="row_major")
def _grouped_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """PyTorch's kernel for devices other than CUDA reads the groups' sizes on the host."""
    problem = _problem(left, right, offs)
    if bias is not None or out_dtype not in (None, left.dtype):
        problem = "as on CUDA, it takes no `bias`, and no other `out_dtype`"
    if problem:
        raise RuntimeError(
            f"_grouped_mm of {left.dtype}{list(left.shape)} and {right.dtype}{list(right.shape)}:"
            f" {problem}."
        )
    if offs is None:
        return torch.bmm(left, right)
    if right.ndim == 3:
        return _by_rows(left, right, offs)
    if left.ndim == 3:
        return _by_rows(right.mT, left.mT, offs).mT
    return grouped_outer(left.mT, right, offs)
