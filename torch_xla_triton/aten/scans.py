"""Running minima and `logcumsumexp`. reductions.py has running sums and products."""

from collections.abc import Callable

import torch

from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.nodes import as_node

Tensor = torch.Tensor
Combine = Callable[[Tensor, Tensor], Tensor]

declare("cummin logcumsumexp", layout="row_major")


@as_node
def scan(tensor: Tensor, dim: int, combine: Combine) -> Tensor:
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
    return scan(tensor, dim, _add_logs)


@override("cummin", Stage.IMPLEMENT, scalars="self")
@as_node
def _cummin(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """torch_xla would run it on the CPU."""
    places = (-tensor if tensor.is_floating_point() else ~tensor).cummax(dim).indices
    return tensor.gather(dim, places), places
