"""Chooses which values go through memory. A group computes the others again where it needs them."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch_xla_triton.fusion import operations, roles
from torch_xla_triton.fusion.graph import VIEWS, Value
from torch_xla_triton.fusion.groups import Group
from torch_xla_triton.fusion.roles import Role, Roles

# The most earlier values that a group considers computing again.
_MOST_RECOMPUTED = 96
# The most steps from a small operand, such as a weight, to the array that it is read from.
_MOST_SMALL_STEPS = 12
_QUICK = frozenset(("add", "convert", "divide", "multiply", "negate", "power", "subtract"))
# The costs for each element. Arithmetic mostly runs while the GPU waits for its memory.
_BYTE, _OPERATION = 16, 1
# A value that nothing else reads must also be written, and takes memory until it is read.
# The write counts a little less than a read, since a later group often shares it.
_KEEPING = 8


class _Choice(NamedTuple):
    # None if it is never read.
    cost_of_reading: int | None
    cost_of_computing: int
    # Their numbers. Empty if it is never computed again.
    operands: tuple[int, ...]


class Storage:
    def __init__(self, groups: list[Group], facts: Roles) -> None:
        self._roles = facts
        grouped = {value for group in groups for value in group.members}
        others = (value for value in facts if value not in grouped)
        self._readers = Counter(self._source(each) for value in others for each in value.operands)
        # What each group reads from memory.
        self.inputs: dict[Group, set[Value]] = {group: set() for group in groups}
        # In the second round, a group can use what later ones have asked to be stored.
        for group in groups * 2:
            self._readers.subtract(self.inputs[group])
            self.inputs[group] = self._choose_inputs(group)
            self._readers.update(self.inputs[group])

    def results(self, kernels: Iterable[Group], ends: list[Value]) -> dict[Group, list[Value]]:
        """What each of these kernels has to write, if XLA computes all else."""
        owner = {value: group for group in kernels for value in group.members}
        results: dict[Group, list[Value]] = {}
        # Each is a value, and the kernel that needs it or None for XLA.
        waiting: list[tuple[Value, Group | None]] = [(each, None) for each in ends]
        seen = set(waiting)
        while waiting:
            value, user = waiting.pop()
            if user and value in self.inputs[user]:
                more: list[tuple[Value, Group | None]] = [(value, None)]
            elif not user and value in owner and self._must_be_written(value):
                results.setdefault(owner[value], []).append(value)
                more = [(value, owner[value])]
            else:
                more = [(each, user) for each in value.operands]
            waiting += [each for each in more if each not in seen]
            seen.update(more)
        return {group: sorted(each, key=lambda v: v.position) for group, each in results.items()}

    def _must_be_written(self, value: Value) -> bool:
        return self._readers[value] > 0 or value.opcode == "reduce"

    def _source(self, value: Value) -> Value:
        """The array that `value` is a view, a slice, a broadcast or a wider copy of."""
        while self._roles[value].role in (Role.LARGE, Role.OF_ROWS) and _adds_nothing(value):
            value = value.operands[0]
        return value

    def _choose_inputs(self, group: Group) -> set[Value]:
        members = set(group.members)
        needed = [o for value in group.members for o in value.operands if o not in members]
        # In the order of a search, so that equal layers ask the same question.
        earlier = list(dict.fromkeys(needed))
        numbers, wanted = {value: number for number, value in enumerate(earlier)}, len(earlier)
        elements = max(each.elements for each in (*group.members, *group.members[0].operands))
        choices: list[_Choice] = []
        for value in earlier:
            cost, can_recompute = self._cost_of_reading(value)
            if cost and value.elements < elements:
                cost = max(1, cost * value.elements // elements)
            if cost is not None and len(earlier) > _MOST_RECOMPUTED:
                can_recompute = False
            operands = value.operands if can_recompute else ()
            for operand in operands:
                if numbers.setdefault(operand, len(earlier)) == len(earlier):
                    earlier.append(operand)
            work = _OPERATION * (value.opcode not in VIEWS)
            choices.append(_Choice(cost, work, tuple(numbers[each] for each in operands)))
        return self._arrays_behind(earlier[n] for n in _cheapest_reads(tuple(choices), wanted))

    def _cost_of_reading(self, value: Value) -> tuple[int | None, bool]:
        """With whether it may be computed again instead."""
        role, read = self._roles[value].role, _BYTE * value.dtype.itemsize
        is_view = value.opcode in VIEWS or value.opcode == "slice"
        is_once = value in self._roles.computed_once
        if value.opcode in ("broadcast", "iota") or value.number is not None:
            return 0, False
        if role is Role.FREE or (role is Role.LARGE and is_view):
            return None, True
        if role is Role.LARGE:
            return read if self._readers[value] else read * 7 // 4 + _KEEPING, not is_once
        return read, False

    def _arrays_behind(self, values: Iterable[Value]) -> set[Value]:
        """Goes back through what costs a kernel nothing, and would cost XLA a kernel."""
        # With the number of small steps that led to each.
        waiting, arrays = [(each, 0) for each in values], set[Value]()
        seen = {each for each, _ in waiting}
        for value, steps in waiting:
            role = self._roles[value].role
            varying = [each for each in value.operands if each.number is None]
            if role is Role.GIVEN:
                steps += 1
                is_short = steps <= _MOST_SMALL_STEPS and len(varying) <= 1
                is_followed = (
                    is_short and _is_cheap(value) and value not in self._roles.computed_once
                )
            else:
                is_followed = role is Role.FREE or _adds_nothing(value)
            if not is_followed:
                arrays.add(value)
                continue
            waiting += [(each, steps) for each in varying if each not in seen]
            seen.update(varying)
        return arrays


def _is_cheap(value: Value) -> bool:
    if value.opcode == "slice":
        return value.operands[0].elements <= roles.MOST_ELEMENTS
    is_quick = value.opcode in _QUICK and operations.template(value) is not None
    return (is_quick or value.opcode == "reshape") and value.elements < roles.LEAST_ELEMENTS


def _adds_nothing(value: Value) -> bool:
    is_wider = value.opcode == "convert" and value.dtype.itemsize > value.operands[0].dtype.itemsize
    return is_wider or value.opcode in VIEWS or value.opcode in ("broadcast", "slice")


@functools.lru_cache(maxsize=256)
def _cheapest_reads(choices: tuple[_Choice, ...], wanted: int) -> list[int]:
    """The values to read, from which the first `wanted` ones follow: a minimum cut.

    Of equal cuts it takes the earliest, since other groups are most likely to share that.
    """
    if not any(each.operands for each in choices):
        return list(range(wanted))
    import networkx  # It is slow to import.

    flow = networkx.DiGraph([("users", (number, "after")) for number in range(wanted)])
    for number, (cost, work, operands) in enumerate(choices):
        limit = {} if cost is None else {"capacity": cost}
        flow.add_edge((number, "after"), (number, "before"), **limit)
        sources: list[Any] = [(each, "after") for each in operands] or ["memory"]
        flow.add_edges_from(((number, "before"), each) for each in sources)
        if operands:
            flow.add_edge((number, "before"), "memory", capacity=work)
    _, (near, _) = networkx.minimum_cut(flow, "users", "memory")
    return [n for n in range(len(choices)) if (n, "after") in near and (n, "before") not in near]
