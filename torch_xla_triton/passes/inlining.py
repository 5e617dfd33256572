"""Inlines the calls that lead to chosen instructions, so that each of those runs in one place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch_xla_triton.xla import proto


def flattened(module: Any, is_chosen: Callable[[Any], bool], new_ids: Iterator[int]) -> Any:
    """A copy, in which the chosen instructions are in the entry, or in the bodies of its loops.

    Each such loop has a body of its own. Those in branches and conditions stay where they were.
    """
    # A computation comes after those that it calls.
    leading: dict[int, Any] = {}

    def callee(instruction: Any) -> Any:
        is_followed = instruction.opcode in ("call", "while")
        return leading.get(instruction.called_computation_ids[0]) if is_followed else None

    for computation in module.computations:
        if any(is_chosen(each) or callee(each) for each in computation.instructions):
            leading[computation.id] = computation
    computations = list(module.computations)

    def add_copy(old: Any) -> Any:
        flat: dict[int, Any] = {}
        root, own_id = copy(old, None, flat), next(new_ids)
        new = proto.Module().computations.add(
            name=_renamed(old.name, own_id),
            id=own_id,
            instructions=flat.values(),
            root_id=root.id,
            program_shape=old.program_shape,
        )
        computations.append(new)
        return new

    def copy(computation: Any, arguments: Sequence[Any] | None, flat: dict[int, Any]) -> Any:
        copies: dict[int, Any] = {}
        for old in computation.instructions:
            operands, inner = [copies[each] for each in old.operand_ids], callee(old)
            if old.opcode == "parameter" and arguments is not None:
                new = arguments[old.parameter_number]
            elif old.opcode == "call" and inner:
                new = copy(inner, operands, flat)
            else:
                new = copied(old, next(new_ids), operands)
                if inner:
                    new.called_computation_ids[0] = add_copy(inner).id
                flat[new.id] = new
            # The entry's parameters must keep the shardings that their buffers have.
            is_settled = new.HasField("sharding") or new.opcode == "parameter"
            if old.HasField("sharding") and not is_settled:
                new.sharding.CopyFrom(old.sharding)
            copies[old.id] = new
        return copies[computation.root_id]

    add_copy(proto.entry_of(module))
    return with_computations(module, computations)


def with_computations(module: Any, computations: Sequence[Any]) -> Any:
    """A copy of `module`, with the last computation as its entry, and those that it calls."""
    entry, new = computations[-1], proto.Module()
    reached = proto.reached(entry, {each.id: each for each in computations})
    new.CopyFrom(module)
    del new.computations[:]
    new.computations.extend([*(each for each in computations if each.id in reached), entry])
    new.entry_computation_id, new.entry_computation_name = entry.id, entry.name
    return new


def copied(instruction: Any, own_id: int, operands: Iterable[Any]) -> Any:
    copy = proto.Instruction()
    copy.CopyFrom(instruction)
    copy.id, copy.name = own_id, _renamed(instruction.name, own_id)
    copy.operand_ids[:] = [each.id for each in operands]
    return copy


def _renamed(name: str, own_id: int) -> str:
    return f"{name.partition('.')[0]}.{own_id}"
