"""Lets XLA write a small slice in place.

torch_xla 2.9's `BuildUnselect` pads the slice and a mask to the size of the whole tensor, and
selects. So each write passes over all of it, and XLA fuses a loop of them into kernels whose
compile time grows with the square of their number.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import Array

# A larger slice costs little more as a selection, which fuses with the operators around it.
_MAX_SHARE = 1 / 8


def write_in_place(module: Any) -> None:
    new_ids = proto.new_ids(module)
    for computation in module.computations:
        by_id = {instruction.id: instruction for instruction in computation.instructions}
        starts = [
            start
            for instruction in by_id.values()
            if instruction.opcode == "select" and _is_small_write(instruction, by_id)
            for start in _make_update(instruction, by_id, new_ids)
        ]
        if starts:
            proto.replace_instructions(computation, [*starts, *computation.instructions])


def _is_small_write(select: Any, by_id: dict[int, Any]) -> bool:
    mask, padded = (by_id[value] for value in select.operand_ids[:2])
    if not (mask.opcode == padded.opcode == "pad" and mask.padding == padded.padding):
        return False
    inside, outside = (by_id[value] for value in mask.operand_ids)
    return (
        inside.opcode == "broadcast"
        and by_id[inside.operand_ids[0]].literal.flags == [True]
        and outside.literal.flags == [False]
        and all(side.low >= 0 <= side.high and not side.interior for side in mask.padding.sides)
        and not any(select.shape.is_dynamic_dimension)
        and math.prod(inside.shape.dimensions) <= _MAX_SHARE * math.prod(select.shape.dimensions)
    )


def _make_update(select: Any, by_id: dict[int, Any], new_ids: Iterator[int]) -> list[Any]:
    """Turns `select` into an update in place. Returns its new operands, the slice's offsets."""
    padded, whole = by_id[select.operand_ids[1]], select.operand_ids[2]
    starts = [_constant(side.low, next(new_ids)) for side in padded.padding.sides]
    select.opcode = "dynamic-update-slice"
    select.operand_ids[:] = [whole, padded.operand_ids[0], *(start.id for start in starts)]
    return starts


def _constant(number: int, own_id: int) -> Any:
    shape = Array((), torch.int64).to_proto()
    literal = {"shape": shape, "numbers": [number]}
    return proto.Instruction(
        name=f"start.{own_id}", id=own_id, opcode="constant", shape=shape, literal=literal
    )
