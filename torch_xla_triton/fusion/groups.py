"""Joins the connected values of each stage, and finds the rows that a kernel would walk."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch_xla_triton.fusion.graph import Value
from torch_xla_triton.fusion.roles import SHORTEST, Role, Roles

# Each sum across rows keeps a tile in registers.
_MOST_SUMS = 8
# A longer kernel takes seconds to compile.
_MOST_MEMBERS = 400
# In elements. Other rows are read in small parts, and XLA pads them for its matrix products.
_WIDEST_LOAD = 8


class Space(NamedTuple):
    """The group's large arrays, as `[blocks, rows, columns]`. No sum keeps the rows apart."""

    blocks: int
    rows: int
    columns: int


@dataclass(eq=False)
class Group:
    stage: int
    members: list[Value]
    # None if XLA computes the group.
    space: Space | None


def find_groups(roles: Roles) -> list[Group]:
    """In the order of their stages."""
    leader: dict[Value, Value] = {}

    def find(value: Value) -> Value:
        while (above := leader.setdefault(value, value)) is not value:
            value, leader[value] = above, leader[above]
        return value

    def stage_of_work(value: Value) -> int:
        return roles[value].stage - (roles[value].role in (Role.ACROSS_ROWS, Role.TURNED))

    members = [v for v, facts in roles.items() if facts.role not in (Role.GIVEN, Role.FREE)]
    for value in members:
        stage = stage_of_work(value)
        for operand in value.operands:
            role = roles[operand].role
            # Those that read one array share the read.
            is_shared = role is not Role.FREE and operand.elements >= value.elements
            is_computed = role in (Role.LARGE, Role.OF_ROWS)
            if roles[operand].stage == stage and (is_computed or is_shared):
                leader[find(value)] = find(operand)
    joined: dict[tuple[Value, int], list[Value]] = {}
    for value in members:
        joined.setdefault((find(value), stage_of_work(value)), []).append(value)
    groups = [_group(stage, values, roles) for (_, stage), values in joined.items()]
    return sorted(groups, key=lambda group: group.stage)


def _group(stage: int, members: list[Value], roles: Roles) -> Group:
    def having(role: Role) -> list[Value]:
        return [each for each in members if roles[each].role is role]

    sizes = {each.operands[0].elements for each in members if each.opcode == "reduce"}
    sizes |= {each.elements for each in having(Role.LARGE) + having(Role.TURNED)}
    lengths = {run.count for each in having(Role.OF_ROWS) if (run := roles[each].run)}
    if len(sizes) > 1 or len(lengths) > 1 or len(members) > _MOST_MEMBERS:
        return Group(stage, members, None)

    [elements] = sizes
    across = {each: run for each in having(Role.ACROSS_ROWS) if (run := roles[each].run)}
    # A tile of a few whole rows would write its transpose in tiny parts.
    turned = [] if lengths else having(Role.TURNED)
    widths = [*(each.sizes[0] for each in turned), *(run.step for run in across.values())]
    columns = max(lengths or widths, default=1)
    if columns == 1 and _joins_arrays(members, roles):
        columns = _fastest_side(having(Role.LARGE)[-1], roles)
    span, taken = elements, set[Value]()
    for each, run in across.items():
        common = math.gcd(span, run.span)
        fits = columns % run.step == common % columns == 0 and common >= SHORTEST * columns
        if fits and len(taken) < _MOST_SUMS:
            span = common
            taken.add(each)
    taken.update(each for each in turned if each.sizes[0] == columns)
    # XLA is as quick where nothing in the group waits for a row's result.
    spreads_rows = any(each.opcode == "broadcast" for each in members)
    if columns < SHORTEST or columns % _WIDEST_LOAD or not (taken or spreads_rows):
        return Group(stage, members, None)
    left_out = {*across, *having(Role.TURNED)} - taken
    members = [each for each in members if each not in left_out]
    return Group(stage, members, Space(elements // span, span // columns, columns))


def _joins_arrays(members: list[Value], roles: Roles) -> bool:
    """XLA is as quick at the total of one array, such as the norm of a gradient."""
    large = (each for each in members if roles[each].role is Role.LARGE)
    return any(len({o for o in v.operands if roles[o].role is not Role.FREE}) > 1 for v in large)


def _fastest_side(value: Value, roles: Roles) -> int:
    return value.sizes[roles[value].strides.index(1)]
