"""The dependencies between a computation's instructions, and barriers that add more of them."""

import graphlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch_xla_triton.xla import proto


class Graph:
    """A computation's instructions by id, each after its operands."""

    def __init__(self, computation: Any) -> None:
        self.root = computation.root_id
        self.instructions = {each.id: each for each in computation.instructions}
        self.operands = {each.id: list(each.operand_ids) for each in computation.instructions}
        self.users: defaultdict[int, set[int]] = defaultdict(set)
        for user, operands in self.operands.items():
            for operand in operands:
                self.users[operand].add(user)

    def opcode(self, value: int) -> str:
        return self.instructions[value].opcode

    def elements(self, value: int) -> float:
        shape = self.instructions[value].shape
        return math.inf if shape.tuple_shapes else math.prod(shape.dimensions)

    def is_used(self, value: int) -> bool:
        return bool(self.users[value]) or value == self.root

    def origin(self, value: int, through: frozenset[str]) -> int:
        """Goes back along first operands, past instructions with these opcodes."""
        while self.opcode(value) in through:
            value = self.operands[value][0]
        return value

    def before_barrier(self, value: int) -> int:
        if self.opcode(value) == "get-tuple-element":
            [barrier] = self.operands[value]
            if self.opcode(barrier) == "opt-barrier":
                [inputs] = self.operands[barrier]
                if self.opcode(inputs) == "tuple":
                    return self.operands[inputs][self.instructions[value].tuple_index]
        return value


class Barriers:
    """Makes the users of chosen values wait for others. A set of chosen values is a bit mask."""

    def __init__(self, graph: Graph, chosen: list[int]) -> None:
        self._graph = graph
        self.bits = {value: 1 << index for index, value in enumerate(chosen)}
        # For each value, the chosen values that it depends on before any barrier is added.
        self.needs: dict[int, int] = {}
        for value, operands in graph.operands.items():
            self.needs[value] = self.bits.get(value, 0)
            for operand in operands:
                self.needs[value] |= self.needs[operand]
        self.waits: dict[int, list[int]] = {}
        # For a chosen value's bit, the dependencies that barriers have added to its users.
        self._added_needs: dict[int, int] = {}

    def _all_needs(self, value: int) -> int:
        needs = self.needs[value]
        for bit, added in self._added_needs.items():
            if self.needs[value] & bit:
                needs |= added
        return needs

    def can_wait(self, chosen: int, value: int) -> bool:
        """False if `value` depends on `chosen`, so that waiting for it would make a cycle."""
        return not self._all_needs(value) & self.bits[chosen]

    def wait(self, chosen: int, values: list[int]) -> None:
        needs, own = 0, self.bits[chosen]
        for value in values:
            needs |= self._all_needs(value)
        for bit, added in self._added_needs.items():
            if added & own:
                self._added_needs[bit] |= needs
        self._added_needs[own] = needs
        self.waits[chosen] = values

    def instructions(self, new_ids: Iterator[int]) -> list[Any]:
        """The computation's new body, in which users of a chosen value read it from its barrier."""
        body = dict(self._graph.instructions)

        def add(opcode: str, shape: Any, operands: list[int]) -> int:
            own_id = next(new_ids)
            name = f"{opcode}.{own_id}"
            body[own_id] = proto.Instruction(
                name=name, id=own_id, opcode=opcode, shape=shape, operand_ids=operands
            )
            return own_id

        for chosen, values in self.waits.items():
            shapes = [body[value].shape for value in (chosen, *values)]
            together = proto.tuple_shape(shapes)
            barrier = add("opt-barrier", together, [add("tuple", together, [chosen, *values])])
            copy = add("get-tuple-element", shapes[0], [barrier])
            for user in self._graph.users[chosen]:
                operands = body[user].operand_ids
                operands[:] = [copy if each == chosen else each for each in operands]
        order = graphlib.TopologicalSorter({key: each.operand_ids for key, each in body.items()})
        return [body[value] for value in order.static_order()]
