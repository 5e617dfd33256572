"""Rewrites one graph for padded arrays. See Note [Padded parts]."""

import math
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_xla_triton.xla import evaluation
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.padding import families, rules
from torch_xla_triton.xla.padding.builder import Builder, Value
from torch_xla_triton.xla.padding.families import Size, Step, Unpaddable
from torch_xla_triton.xla.padding.rules import Operand, changes

# With an array of this many elements, padding may add a quarter to a size. Otherwise it may double.
_MANY_ELEMENTS = 1 << 24


class Rewritten(NamedTuple):
    # Empty if there is nothing to compute.
    module: bytes
    # What each parameter is: a CPU tensor, or the number of one of the original's parameters. The
    # shape of that is the parameter's, or smaller, and then the caller has to pad it.
    sources: list[torch.Tensor | int]
    shapes: list[tuple[int, ...]]
    # Each of the original's results starts this parameter of the original's, or the next result.
    results: list[int | None]


def rewrite(module: Any, padded: Container[tuple[int, ...]]) -> Rewritten:
    """Parameters and results that have one of the shapes `padded` keep it. Raises `Unpaddable`."""
    steps = families.compared(families.steps_of(module))
    results = [steps[position] for position in steps[-1].operands]
    edges = [step for step in steps if step.instruction.opcode == "parameter"] + results
    steps = _with_fixed(steps, [n for step in edges if step.sizes in padded for n in step.sizes])
    if not any(changes(*step.sizes, *step.settings) for step in steps):
        raise Unpaddable("no number that has changed")
    if any(0 in step.sizes for step in steps):
        raise Unpaddable("an empty array")

    largest = max(math.prod(step.instruction.shape.dimensions) for step in steps)
    writer = _Writer(Builder(module, 4 if largest >= _MANY_ELEMENTS else 1))
    trimmed = _trimmed_parameters(steps, padded, writer.build)
    values: list[Operand] = []
    for step in steps[:-1]:
        values.append(Operand(writer.write(step, [values[i] for i in step.operands]), step.sizes))
    computed = [values[i].value for i in steps[-1].operands if i not in trimmed]
    new = writer.build.finish(computed) if computed else b""
    table = torch.tensor(writer.build.table, dtype=torch.int32, device="cpu")
    return Rewritten(
        new,
        [table, *writer.sources],
        [tuple(table.shape), *writer.shapes],
        [trimmed.get(position) for position in steps[-1].operands],
    )


def _with_fixed(steps: list[Step], numbers: Sequence[int]) -> list[Step]:
    """These numbers, and all that go with them, are built into the module after all."""
    symbols = {number.symbol for number in numbers if isinstance(number, Size)}

    def fixed(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(int(n) if isinstance(n, Size) and n.symbol in symbols else n for n in numbers)

    return [
        s._replace(sizes=fixed(s.sizes), settings=fixed(s.settings)) if symbols else s
        for s in steps
    ]


def _trimmed_parameters(
    steps: list[Step], padded: Container[tuple[int, ...]], build: Builder
) -> dict[int, int]:
    """The steps that only trim a padded parameter, with its number. They keep its capacities."""
    parameters: dict[int, Step] = {}
    for position, step in enumerate(steps):
        opcode, windows = step.instruction.opcode, step.instruction.slices
        trims = opcode == "slice" and all((each.start, each.stride) == (0, 1) for each in windows)
        if opcode == "parameter" and step.sizes in padded:
            parameters[position] = step
        elif trims and (source := parameters.get(step.operands[0])):
            parameters[position] = source
            for size, room in zip(step.sizes, source.sizes, strict=True):
                build.capacity(size, room)
    return {
        position: source.instruction.parameter_number
        for position, source in parameters.items()
        if steps[position] is not source
    }


class _Writer:
    def __init__(self, build: Builder) -> None:
        self.build = build
        self.sources: list[torch.Tensor | int] = []
        self.shapes: list[tuple[int, ...]] = []
        self._constants: dict[Hashable, Value] = {}

    def write(self, step: Step, operands: list[Operand]) -> Value:
        instruction = step.instruction
        if instruction.opcode == "parameter":
            return self._parameter(step, instruction.parameter_number)
        if not changes(*step.sizes, *step.settings, *(n for x in operands for n in x.sizes)):
            return rules.unchanged(self.build, step, *operands)
        if instruction.opcode == "constant":
            return self._constant(step)
        if instruction.opcode not in rules.RULES:
            raise Unpaddable(instruction.opcode)
        return rules.RULES[instruction.opcode](self.build, step, *operands)

    def _parameter(self, step: Step, source: torch.Tensor | int) -> Value:
        self.sources.append(source)
        self.shapes.append(self.build.capacities(step.sizes))
        return self.build.parameter(step.instruction.shape.element_type, self.shapes[-1])

    def _constant(self, step: Step) -> Value:
        """Such as the count that a mean divides by, or the result of `arange`."""
        if (key := families.name_of(step.settings[0])) not in self._constants:
            try:
                array = Array.from_proto(step.instruction.shape)
                bits = evaluation.constant(step.instruction.literal, array)
            except (KeyError, evaluation.Inexact):
                raise Unpaddable("a constant of an unusual type") from None
            value = torch.from_numpy(np.array(bits)).view(array.dtype)
            self._constants[key] = self._parameter(step, value)
        return self._constants[key]
