"""Fused attention on padded tensors.

A weight of zero does not remove a NaN, so the padding of every operand of a product is zeroed. The
padded keys are hidden by the call's own mask or bias, or by causality, or else by a mask of one
row. The kernels skip tiles of keys that are all hidden.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.compile.buckets.padded import Dim, Padded, has_padding, is_real, merged
from torch_xla_triton.compile.buckets.sizes import NoRule
from torch_xla_triton.compile.buckets.steps import rule
from torch_xla_triton.ops.attention.problem import Inputs, Settings

# As a padded query's log-sum, this makes all its weights zero. It stays finite in another base.
_BEYOND_ANY_SCORE = 1e38


class _Call(NamedTuple):
    """The operands, with their real elements in the same places and their padding made harmless."""

    operands: Any
    settings: Settings
    # Those of the log-sums.
    statistics: tuple[Dim, ...]

    @staticmethod
    def of(arguments: Sequence[Any]) -> "_Call":
        *tensors, text = arguments
        given: Any = Inputs(*tensors)
        settings = Settings.from_json(text)
        length = settings.length_dim
        if any(each.padded_axes([settings.heads_dim, 3]) for each in given[:3]):
            raise NoRule("attention with a changing number or size of heads")
        query = given.query.plain([length]).filled(0)
        batch, heads, queries = (query.dims[axis] for axis in (0, settings.heads_dim, length))
        key, value = (each.arranged(0, batch).plain([length]).filled(0) for each in given[1:3])
        keys = key.dims[length]

        def placed(tensor: Padded | None, *dims: Dim) -> Padded | None:
            return None if tensor is None else tensor.broadcast_to(dims)

        scores = batch, heads, queries, keys
        mask, bias = placed(given.mask, *scores), placed(given.bias, *scores)
        is_hidden = mask is not None or bias is not None or (settings.causal and queries == keys)
        if has_padding(keys) and not is_hidden:
            mask = Padded(is_real(keys).view(1, 1, 1, -1), [(1,), (1,), (1,), keys], is_zeroed=True)
        operands = given._replace(
            query=query,
            key=key,
            value=value,
            mask=None if mask is None else mask.filled(False),
            bias=None if bias is None else bias.filled(-torch.inf),
            sequence_ids=placed(given.sequence_ids, batch, queries),
            query_bits=placed(given.query_bits, batch, heads, queries),
            key_bits=placed(given.key_bits, keys),
        )
        rows = queries if bias is None else merged((2, *queries))
        return _Call(operands, settings, (batch, heads, rows))

    def arguments(self) -> list[Any]:
        tensors = (None if each is None else each.tensor for each in self.operands)
        return [*tensors, self.settings.to_json()]

    @property
    def output_dims(self) -> tuple[Dim, ...]:
        return *self.operands.query.dims[:3], self.operands.value.dims[3]


@rule("torch_xla_triton::attention", zeroed=(0, 1, 2))
def _attention(op: Any, *arguments: Any) -> tuple[Padded, Padded]:
    call = _Call.of(arguments)
    output, log_sums = op(*call.arguments())
    return Padded(output, call.output_dims), Padded(log_sums, call.statistics)


@rule("torch_xla_triton::attention_backward", zeroed=(2,))
def _attention_backward(
    op: Any, output: Padded, log_sums: Padded, output_grad: Padded, *arguments: Any
) -> list[Padded]:
    call = _Call.of(arguments)
    output, output_grad = (
        each.broadcast_to(call.output_dims).filled(0) for each in (output, output_grad)
    )
    log_sums = log_sums.broadcast_to(call.statistics).filled(_BEYOND_ANY_SCORE)
    grads = op(output.tensor, log_sums.tensor, output_grad.tensor, *call.arguments())

    operands = call.operands
    extras = operands.bias if call.settings.needs_bias_grad else None, operands.sinks
    sources = [*operands[:3], *(extra for extra in extras if extra is not None)]
    # Every weight of a padded query or key is zero, and so is its gradient.
    return [
        source.like(grad, is_zeroed=position < 3)
        for position, (source, grad) in enumerate(zip(sources, grads, strict=True))
    ]
