"""Gives each scatter 32-bit indices under SPMD.

Where a scatter's indices are sharded unevenly, XLA pads them with a 32-bit -1, and aborts the
process if they have another type.
"""

from typing import Any

import torch

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.building import Body, array

_LARGEST = 2**31 - 1


def narrow(module: Any) -> None:
    new_ids = proto.new_ids(module)
    for computation in module.computations:
        body, by_id = Body(new_ids), {each.id: each for each in computation.instructions}
        for each in computation.instructions:
            if each.opcode == "scatter":
                # The indices are between the targets and as many updates.
                position = len(each.operand_ids) // 2
                target, indices = (by_id[each.operand_ids[i]] for i in (0, position))
                is_wide = Array.from_proto(indices.shape).dtype != torch.int32
                if is_wide and max(target.shape.dimensions, default=0) <= _LARGEST:
                    each.operand_ids[position] = _narrowed(body, indices).id
            body.instructions.append(each)
        if len(body.instructions) > len(by_id):
            proto.replace_instructions(computation, body.instructions)


def _narrowed(body: Body, indices: Any) -> Any:
    """An index that is out of range stays so."""
    sizes = indices.shape.dimensions
    wide = body.add("convert", array(torch.int64, *sizes), indices)
    low, high = (body.full(limit, torch.int64, *sizes) for limit in (-1, _LARGEST))
    return body.add(
        "convert", array(torch.int32, *sizes), body.add("clamp", wide.shape, low, wide, high)
    )
