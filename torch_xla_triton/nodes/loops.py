"""A function that is applied to its own results, as one loop of XLA's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch_xla.core import xla_builder
from torch_xla.core.xla_builder import Op

from torch_xla_triton.nodes import Function, Node
from torch_xla_triton.xla import random_state, xlac


def repeat(count: int, function: Function, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`tensors = function(*tensors)`, `count` times, in a graph of the size of one.

    `function` is pure, as in Note [Nodes], but sees the caller's autocast. It may read other
    tensors that are already computed, and draws new random numbers each time.
    """
    device, is_cast = tensors[0].device, torch.is_autocast_enabled("xla")
    dtype = torch.get_autocast_dtype("xla")

    def with_modes(*inputs: torch.Tensor) -> Any:
        with torch._C._EnableTorchFunction(), torch.autocast("xla", dtype, is_cast, False):
            return function(*inputs)

    node = Node("repeated", with_modes, tensors, device)
    # The loop's state is `tensors`, a random key if it draws, other tensors that it reads, and
    # the count of iterations.
    operands, positions = node.with_key(tensors, count), []
    has_key = len(operands) > len(tensors)
    for source in node.sources:
        positions.append(source if isinstance(source, int) else len(operands))
        if not isinstance(source, int):
            operands.append(source)

    def is_unfinished(state: Op) -> Op:
        done = state.get_tuple_element(len(operands))
        return done < xlac.scalar(state.builder(), count, "s32")

    def advance(state: Op) -> Op:
        items = [state.get_tuple_element(i) for i in range(len(operands) + 1)]
        results = Op.call(node.computation, [items[position] for position in positions])
        items[: len(tensors)] = map(results.get_tuple_element, range(len(tensors)))
        if has_key:
            stride = random_state.signed(node.draws * random_state.STRIDE)
            items[len(tensors)] += xlac.scalar(state.builder(), stride, "s64")
        items[-1] += xlac.scalar(state.builder(), 1, "s32")
        return Op.tuple(items)

    def loop(*inputs: Op) -> Op:
        start = Op.tuple([*inputs, xlac.scalar(inputs[0].builder(), 0, "s32")])
        parts = (
            xla_builder.create_computation(part.__name__, part, [start.shape()])
            for part in (is_unfinished, advance)
        )
        end = start.while_loop(*parts)
        return Op.tuple([end.get_tuple_element(i) for i in range(len(tensors))])

    shapes = [xla_builder.tensor_shape(operand) for operand in operands]
    computation = xla_builder.create_computation("repeat", loop, shapes)
    types = tuple(map(xlac.element_type, operands))
    return xlac.apply_computation(computation, types, operands)
