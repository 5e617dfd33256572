"""Gives each device its own copy of a whole tensor that code on shards uses.

A function under `shard_map` can read tensors that are not its arguments. XLA would take such a
tensor for a shard, and abort the process if code outside used it too.
"""

from typing import Any

from torch_xla_triton.xla import proto, tiling
from torch_xla_triton.xla.building import Body


def copy_to_shards(module: Any) -> None:
    entry = proto.entry_of(module)
    if any(tiling.is_manual(i.sharding) and i.sharding.subgroup_kinds for i in entry.instructions):
        return  # Only some axes of the mesh are manual, which `shard_map` never does.
    body, copies = Body(proto.new_ids(module)), {}
    # A tuple may hold both kinds, so what is taken from one that holds a shard is in neither.
    shards: set[int] = set()
    wholes: dict[int, Any] = {}
    for each in entry.instructions:
        operands = each.operand_ids
        if each.custom_call_target == tiling.TO_SHARDS:
            shards.add(each.id)
        elif each.custom_call_target == tiling.FROM_SHARDS:
            wholes[each.id] = each
        elif each.opcode != "tuple" and (
            tiling.is_manual(each.sharding) or not shards.isdisjoint(operands)
        ):
            shards.add(each.id)
            for position, operand in enumerate(operands):
                if (whole := wholes.get(operand)) and _is_computed_array(whole):
                    if operand not in copies:
                        copies[operand] = tiling.to_shards(
                            body, whole, whole.shape, tiling.REPLICATED
                        )
                    operands[position] = copies[operand].id
        elif all(operand in wholes for operand in operands):
            wholes[each.id] = each
        body.instructions.append(each)
    if copies:
        proto.replace_instructions(entry, body.instructions)


def _is_computed_array(instruction: Any) -> bool:
    return (
        instruction.opcode not in ("constant", "after-all") and not instruction.shape.tuple_shapes
    )
