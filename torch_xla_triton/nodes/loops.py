"""Functions that are applied to their own results, each as one loop of XLA's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_xla.core import xla_builder
from torch_xla.core.xla_builder import Op

from torch_xla_triton.nodes import Function, Node
from torch_xla_triton.xla import random_state, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES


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
    # The loop carries `tensors`, a random key if it draws, and other tensors that it reads.
    operands = node.with_key(tensors, count)
    has_key = len(operands) > len(tensors)
    positions = _place_sources(node, operands)

    def advance(items: list[Op], done: Op) -> None:
        results = Op.call(node.computation, [items[position] for position in positions])
        items[: len(tensors)] = map(results.get_tuple_element, range(len(tensors)))
        if has_key:
            stride = random_state.signed(node.draws * random_state.STRIDE)
            items[len(tensors)] += xlac.scalar(done.builder(), stride, "s64")

    return _loop("repeat", count, advance, operands, len(tensors))


def scan(
    function: Function,
    state: Sequence[torch.Tensor],
    sequences: Sequence[torch.Tensor],
    constants: Sequence[torch.Tensor] = (),
    reverse: bool = False,
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """`state, outputs = function(state, rows, constants)` for each row of the `sequences`.

    Gives the last state, and the outputs stacked in the order of the rows. `function` is pure, as
    in Note [Nodes], and draws no random numbers. Each call traces it, so call this in a node.
    """
    count, carried, read = len(sequences[0]), len(state), len(state) + len(sequences)
    outputs: list[tuple[torch.Size, torch.dtype]] = []

    def flat(*inputs: torch.Tensor) -> list[torch.Tensor]:
        after, rows = function(inputs[:carried], inputs[carried:read], inputs[read:])
        outputs.extend((row.shape, row.dtype) for row in rows)
        return [*after, *rows]

    examples = [*state, *(each.new_empty(each.shape[1:]) for each in sequences), *constants]
    node = Node("scanned", flat, examples, sequences[0].device)
    operands = [*state, *sequences, *constants]
    positions = _place_sources(node, operands)

    def advance(items: list[Op], done: Op) -> None:
        zero, last = (xlac.scalar(done.builder(), number, "s32") for number in (0, count - 1))
        index = last - done if reverse else done
        inputs = items.copy()
        for i in range(carried, read):
            shape = [*examples[i].shape]
            row = items[i].dynamic_slice([index, *[zero] * len(shape)], [1, *shape])
            inputs[i] = row.reshape(shape)
        results = Op.call(node.computation, [inputs[position] for position in positions])
        items[:carried] = map(results.get_tuple_element, range(carried))
        for i, (size, _) in enumerate(outputs):
            row = results.get_tuple_element(carried + i).reshape([1, *size])
            stack = items[len(operands) + i]
            items[len(operands) + i] = stack.dynamic_update_slice(row, [index, *[zero] * len(size)])

    def stacks(builder: Any) -> list[Op]:
        return [
            xlac.scalar(builder, 0, ELEMENT_TYPES[dtype].name).broadcast([count, *size])
            for size, dtype in outputs
        ]

    results = _loop("scan", count, advance, operands, carried, stacks)
    return results[:carried], results[carried:]


def _place_sources(node: Node, operands: list[torch.Tensor]) -> list[int]:
    """Appends the tensors that `node` has captured. Gives the position of each of its operands."""
    positions = []
    for source in node.sources:
        positions.append(source if isinstance(source, int) else len(operands))
        if not isinstance(source, int):
            operands.append(source)
    return positions


def _loop(
    name: str,
    count: int,
    advance: Callable[[list[Op], Op], None],
    operands: list[torch.Tensor],
    returned: int,
    make_others: Callable[[Any], list[Op]] = lambda builder: [],
) -> list[torch.Tensor]:
    """`advance` changes the list of operands and others, given the count of finished iterations.

    Gives the first `returned` operands and the others, as they are at the end.
    """

    def loop(*inputs: Op) -> Op:
        builder = inputs[0].builder()
        items = [*inputs, *make_others(builder)]

        def is_unfinished(state: Op) -> Op:
            return state.get_tuple_element(len(items)) < xlac.scalar(state.builder(), count, "s32")

        def iteration(state: Op) -> Op:
            *current, done = map(state.get_tuple_element, range(len(items) + 1))
            advance(current, done)
            return Op.tuple([*current, done + xlac.scalar(state.builder(), 1, "s32")])

        start = Op.tuple([*items, xlac.scalar(builder, 0, "s32")])
        parts = (
            xla_builder.create_computation(part.__name__, part, [start.shape()])
            for part in (is_unfinished, iteration)
        )
        end = start.while_loop(*parts)
        kept = [*range(returned), *range(len(inputs), len(items))]
        return Op.tuple([end.get_tuple_element(i) for i in kept])

    shapes = [xla_builder.tensor_shape(operand) for operand in operands]
    computation = xla_builder.create_computation(name, loop, shapes)
    types = tuple(map(xlac.element_type, operands))
    return xlac.apply_computation(computation, types, operands)
