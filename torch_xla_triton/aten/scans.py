"""Running minima, products of int64 and `logcumsumexp`. reductions.py has running sums."""

from collections.abc import Callable

import torch

from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

Tensor = torch.Tensor
Combine = Callable[[Tensor, Tensor], Tensor]


@as_node
def _scan(tensor: Tensor, dim: int, combine: Combine) -> Tensor:
    """Scans the pairs, and then fills in between. That takes linear work, in few rounds."""

    def along_last(x: Tensor) -> Tensor:
        if (length := x.shape[-1]) < 2:
            return x.clone()
        pairs = length // 2
        odd = along_last(combine(x[..., :-1:2], x[..., 1::2]))
        even = torch.cat([x[..., :1], combine(odd[..., : (length - 1) // 2], x[..., 2::2])], -1)
        both = torch.stack([even[..., :pairs], odd], -1).flatten(-2)
        return torch.cat([both, even[..., pairs:]], -1)

    return along_last(tensor.movedim(dim, -1)).movedim(-1, dim)


def _add_logs(first: Tensor, second: Tensor) -> Tensor:
    # The difference of two equal infinities would be NaN.
    gap = (first - second).abs().masked_fill(first == second, 0)
    return first.maximum(second) + (-gap).exp().log1p()


@override("logcumsumexp", Stage.IMPLEMENT, widen=True, scalars="self")
def _logcumsumexp(tensor: Tensor, dim: int) -> Tensor:
    """torch_xla would run it on the CPU."""
    special_values.require_floats("logcumsumexp", tensor)
    return _scan(tensor, dim, _add_logs)


@override("cumprod", Stage.ACCELERATE)
def _cumprod(kernel: Function, tensor: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """torch_xla would run it on the CPU for int64, which is the dtype for a mask."""
    if dtype is not torch.int64:
        return kernel(tensor, dim, dtype=dtype)
    return storage.on_wrappers(_scan, tensor, dim, torch.mul)


@override("cummin", Stage.IMPLEMENT, scalars="self")
@as_node
def _cummin(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """torch_xla would run it on the CPU."""
    places = (-tensor if tensor.is_floating_point() else ~tensor).cummax(dim).indices
    return tensor.gather(dim, places), places
