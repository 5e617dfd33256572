"""Keeps the large table of zeros that a scatter starts from out of the peak of memory.

The fill needs nothing, so XLA may schedule it anywhere. That of an embedding's gradient can then
stay alive through the whole backward pass. A barrier makes it wait for the scatter's rows.
"""

import math
from typing import Any

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.building import Body

_LEAST_ELEMENTS = 1 << 24
_SPREADING = frozenset(("broadcast", "reshape", "convert"))


def fill_before_scatter(module: Any) -> None:
    new_ids = proto.new_ids(module)
    for computation in module.computations:
        large = {each.id for each in computation.instructions if _is_large_scatter(each)}
        if not large:
            continue
        by_id, body = {each.id: each for each in computation.instructions}, Body(new_ids)
        for each in computation.instructions:
            if each.id in large:
                _wait_for_rows(body, each, by_id)
            body.instructions.append(each)
        proto.replace_instructions(computation, body.instructions)


def _is_large_scatter(instruction: Any) -> bool:
    return instruction.opcode == "scatter" and _elements(instruction) >= _LEAST_ELEMENTS


def _elements(instruction: Any) -> int:
    return math.prod(instruction.shape.dimensions)


def _wait_for_rows(body: Body, scatter: Any, by_id: dict[int, Any]) -> None:
    table, _, rows = (by_id[each] for each in scatter.operand_ids)
    # Each cast on the way may round the number.
    number, casts = table, []
    while number.opcode in _SPREADING:
        if number.opcode == "convert":
            casts.append(number.shape.element_type)
        number = by_id[number.operand_ids[0]]
    # The barrier makes XLA store the rows, which must not cost more than it saves.
    if number.opcode != "constant" or number.shape.dimensions or _elements(rows) > _elements(table):
        return
    together = body.tuple([number, rows])
    barrier = body.add("opt-barrier", together.shape, together)
    number = body.item(barrier, 0)
    for element_type in reversed(casts):
        number = body.add("convert", {"element_type": element_type, "layout": {}}, number)
    scatter.operand_ids[0] = body.add("broadcast", table.shape, number).id
    # XLA drops what nothing takes from a barrier.
    scatter.operand_ids[2] = body.item(barrier, 1).id
