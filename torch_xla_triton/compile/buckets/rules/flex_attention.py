"""Fused `flex_attention` on padded tensors.

The true sizes become more captured tensors, and the mods get steps that use them: padded scores are
minus infinity, and a negative index counts from the true end. A padded block of rows lists no
blocks of columns, so it costs nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.buckets.padded import Dim, Padded, has_padding, size_of
from torch_xla_triton.compile.buckets.sizes import NoRule, number
from torch_xla_triton.compile.buckets.steps import rule
from torch_xla_triton.ops.attention.flex.mods import BATCH, KEY, QUERY, Mods, Step
from torch_xla_triton.ops.attention.flex.operators import differentiable
from torch_xla_triton.ops.attention.flex.problem import Inputs, Settings


class _Call:
    """The operands, with their real elements first and their padding zeroed."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        given: Any = Inputs(*arguments[:-1])
        if any(each.padded_axes([1, 3]) for each in given[:3]):
            raise NoRule("attention with a changing number or size of heads")
        query = given.query.plain().filled(0)
        batch = query.dims[0]

        def placed(tensor: Padded) -> Padded:
            """For a tensor whose first dimension is the batch, or is repeated along it."""
            tensor = tensor.plain()
            return (tensor.arranged(0, batch) if tensor.padded_axes([0]) else tensor).filled(0)

        key = placed(given.key)
        value = placed(given.value.arranged(2, key.dims[2]))
        lists = [list(map(placed, each)) for each in (given.key_blocks, given.query_blocks)]
        if any(tensor.padded_axes([1]) for each in lists for tensor in each):
            raise NoRule("a BlockMask with a changing number of heads")
        captured = [tensor.plain().filled(0) for tensor in given.captured]
        self.operands: Any = Inputs(query, key, value, lists[0], lists[1], captured)  # type: ignore[arg-type]
        self.statistics_dims, self.output_dims = query.dims[:3], (*query.dims[:3], value.dims[3])

        self._steps: list[Step] = []
        self._sizes: list[Dim] = []
        settings = Settings.from_json(arguments[-1])
        limits = {BATCH: batch, QUERY: query.dims[2], KEY: key.dims[2]}
        self.settings = settings._replace(mods=self._with_true_sizes(settings.mods, limits))

    def _add(self, *fields: Any) -> int:
        self._steps.append(Step(*fields))
        return len(self._steps) - 1

    def _true_size(self, dim: Dim) -> int:
        if dim not in self._sizes:
            self._sizes.append(dim)
        return self._add("load", "int32", (), len(self.operands.captured) + self._sizes.index(dim))

    def _from_true_end(self, index: int, dim: Dim) -> int:
        if index <= KEY or not has_padding(dim):
            return index
        type = self._steps[index].type
        is_negative = self._add("lt", "int1", (index, self._add("constant", type, (), 0)))
        wrapped = self._add("add", type, (index, self._true_size(dim)))
        return self._add("where", type, (is_negative, wrapped, index))

    def _with_true_sizes(self, mods: Mods, limits: dict[int, Dim]) -> Mods:
        moved: list[int] = []
        for step in mods.steps:
            operands = tuple(moved[each] for each in step.operands)
            if step.operation == "load":
                dims = self.operands.captured[step.value].dims
                operands = tuple(map(self._from_true_end, operands, dims))
            moved.append(self._add(*step._replace(operands=operands)))

        score, hidden = moved[mods.score], self._add("constant", "float32", (), -torch.inf)
        for position, dim in limits.items():
            if has_padding(dim):
                is_real = self._add("lt", "int1", (position, self._true_size(dim)))
                score = self._add("where", "float32", (is_real, score, hidden))
        return Mods(
            tuple(self._steps),
            score,
            None if mods.mask is None else moved[mods.mask],
            None if mods.score_grad is None else moved[mods.score_grad],
            tuple((moved[load], moved[grad]) for load, grad in mods.load_grads),
        )

    def arguments(self) -> list[Any]:
        *lists, captured = ([tensor.tensor for tensor in each] for each in self.operands[3:])
        captured += [number(size_of(dim)) for dim in self._sizes]
        return [*(t.tensor for t in self.operands[:3]), *lists, captured, self.settings.to_json()]


@rule("torch_xla_triton::flex_attention", zeroed=(0, 1, 2))
def _flex_attention(op: Any, *arguments: Any) -> list[Padded]:
    call = _Call(arguments)
    output, *statistics = op(*call.arguments())
    return [
        Padded(output, call.output_dims),
        *(Padded(t, call.statistics_dims) for t in statistics),
    ]


@rule("torch_xla_triton::flex_attention_backward", zeroed=(2,))
def _flex_attention_backward(op: Any, *arguments: Any) -> list[Padded]:
    call = _Call(arguments[4:])
    results = (
        None if result is None else result.broadcast_to(dims).filled(0).tensor
        for result, dims in zip(
            arguments, [call.output_dims, call.statistics_dims] * 2, strict=False
        )
    )
    grads = op(*results, *call.arguments())
    sources = differentiable(call.operands, call.settings)
    return [source.like(grad) for source, grad in zip(sources, grads, strict=True)]
