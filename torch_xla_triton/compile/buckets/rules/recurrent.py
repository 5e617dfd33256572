"""Recurrent layers on padded tensors. Their loops pass over padding, as for a packed batch."""

from collections.abc import Sequence
from typing import Any

from torch_xla_triton.compile.buckets.padded import Padded
from torch_xla_triton.compile.buckets.sizes import NoRule
from torch_xla_triton.compile.buckets.steps import rule


@rule("torch_xla_triton::recurrent torch_xla_triton::recurrent_backward")
def _recurrent(
    op: Any,
    kind: str,
    sequence: Padded,
    states: Sequence[Padded],
    weights: Sequence[Padded],
    active: None,
    reverse: bool,
    *records: Padded,
) -> Any:
    if active is not None or any(weight.padded_axes() for weight in weights):
        raise NoRule("weights whose sizes change")
    sequence = sequence.plain()
    is_real = sequence.is_real([0, 1])[..., 0].expand(sequence.tensor.shape[:2])
    lists = ([each.plain().tensor for each in group] for group in (states, weights))
    others = (each.plain().tensor for each in records)
    return op(kind, sequence.tensor, *lists, is_real, reverse, *others)
