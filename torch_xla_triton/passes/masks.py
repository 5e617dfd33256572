"""Stops XLA from dropping NaNs and infinities that are multiplied by a boolean mask.

XLA turns `x * convert(mask)` into a selection, so a NaN or an infinity times False is zero. On CUDA
it is NaN. XLA does not see the mask if it is converted to bytes first, which costs nothing in a
fused kernel.
"""

from typing import Any

import torch

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import ELEMENT_TYPES

_BOOL, _BYTE = (ELEMENT_TYPES[dtype].number for dtype in (torch.bool, torch.int8))
_FLOATS = {element.number for dtype, element in ELEMENT_TYPES.items() if dtype.is_floating_point}


def convert_through_bytes(module: Any) -> None:
    new_ids = proto.new_ids(module)
    for computation in module.computations:
        masks, body = set(), []
        for instruction in computation.instructions:
            element_type = instruction.shape.element_type
            if element_type == _BOOL:
                masks.add(instruction.id)
            elif (
                element_type in _FLOATS
                and instruction.opcode == "convert"
                and instruction.operand_ids[0] in masks
            ):
                body.append(_as_bytes(instruction, next(new_ids)))
                instruction.operand_ids[0] = body[-1].id
            body.append(instruction)
        if len(body) > len(computation.instructions):
            proto.replace_instructions(computation, body)


def _as_bytes(convert: Any, own_id: int) -> Any:
    copy = proto.Instruction()
    copy.CopyFrom(convert)
    copy.id, copy.name, copy.shape.element_type = own_id, f"bytes.{own_id}", _BYTE
    return copy
