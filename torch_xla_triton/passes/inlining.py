"""Brings chosen instructions into a program's entry, by inlining the calls that lead to them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_xla_triton.xla import proto


def entry_of(module: Any) -> Any:
    return next(each for each in module.computations if each.id == module.entry_computation_id)


def flat_entry(
    module: Any, is_chosen: Callable[[Any], bool], new_ids: Iterator[int]
) -> tuple[list[Any], int]:
    """New instructions for the entry, and the id of their root. Loops and branches stay whole."""
    # Each computation comes after those that it calls.
    to_inline: dict[int, Any] = {}

    def callee(instruction: Any) -> Any:
        is_call = instruction.opcode == "call"
        return to_inline.get(instruction.called_computation_ids[0]) if is_call else None

    for computation in module.computations:
        if any(is_chosen(each) or callee(each) for each in computation.instructions):
            to_inline[computation.id] = computation
    flat: dict[int, Any] = {}

    def copy(computation: Any, arguments: Sequence[int] | None) -> int:
        ids: dict[int, int] = {}
        for old in computation.instructions:
            operands = [ids[each] for each in old.operand_ids]
            if old.opcode == "parameter" and arguments is not None:
                new = flat[arguments[old.parameter_number]]
            elif inner := callee(old):
                new = flat[copy(inner, operands)]
            else:
                new = proto.Instruction()
                new.CopyFrom(old)
                new.id = next(new_ids)
                new.name = f"{old.name.partition('.')[0]}.{new.id}"
                new.operand_ids[:] = operands
                flat[new.id] = new
            # The entry's parameters must keep the shardings that their buffers have.
            if old.HasField("sharding") and not (
                new.HasField("sharding") or new.opcode == "parameter"
            ):
                new.sharding.CopyFrom(old.sharding)
            ids[old.id] = new.id
        return ids[computation.root_id]

    root = copy(entry_of(module), None)
    return list(flat.values()), root


def replace_entry(
    module: Any, instructions: list[Any], root: int, added: Sequence[Any] = ()
) -> None:
    """`added` are new computations that it calls. Those that it no longer calls are dropped."""
    entry = entry_of(module)
    proto.replace_instructions(entry, instructions)
    entry.root_id = root
    computations = {each.id: each for each in (*module.computations, *added)}
    reached = proto.reached(entry, computations)
    del module.computations[:]
    module.computations.extend([*(c for c in computations.values() if c.id in reached), entry])
