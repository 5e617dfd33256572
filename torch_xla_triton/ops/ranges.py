"""A check of integers that a compiled graph keeps, for layers above autograd. See Note [Checks]."""

import torch

from torch_xla_triton.ops import library
from torch_xla_triton.xla import checks


def _within(values: torch.Tensor, low: int, high: int, message: str) -> torch.Tensor:
    return checks.require(checks.Range(values, low, high, message)).clone()


# A copy of `values`, to be used in their place. The arguments are those of a `Range`.
within = library.define(
    "within(Tensor values, SymInt low, SymInt high, str message) -> Tensor",
    _within,
    lambda values, *_: values.new_empty(values.shape),
)
