"""torch_xla 2.9 gives different graphs one hash, and then runs the one that it compiled first.

The hash covers the operators and their inputs' shapes, but not which input each one reads. So after
`(a - b) * a`, the graph of `(a - b) * b` gives `(b - a) * b`. Nor does it cover the precision of
matrix products, the shapes of some random draws, or the factors of a loss scale.
"""

import functools
from collections.abc import Callable

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.xla import xlac


def install() -> None:
    _tensors.complete_graph_hashes(xlac.BINDINGS.__file__)
    _tensors.salt_graph_hashes(xlac.matmul_precision())


def follow_precision(set_precision: Callable[[str], None]) -> Callable[[str], None]:
    @functools.wraps(set_precision)
    def wrapper(precision: str) -> None:
        set_precision(precision)
        _tensors.salt_graph_hashes(xlac.matmul_precision())

    return wrapper


def update_loss_scale(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    overflows: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`_amp_update_scale`, from operators whose numbers are in the hash."""
    overflowed, is_due = overflows.reshape(()) != 0, good_steps + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    next_steps = (good_steps + 1).masked_fill(overflowed | is_due, 0)
    return torch.where(overflowed, scale * backoff, grown), next_steps
