"""Finds the results of a program that follow from a failed check. See Note [Checks].

This changes no program, and runs only after a failure.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch_xla_triton.passes.reports import Layout
from torch_xla_triton.xla import checks, proto

# What has spoiled a value: the position of an argument, or the message of a check. None if nothing
# has. A tuple may have a list, with an item for each of its own.
Cause = Any

# Each item of the result needs only that operand, if there are several.
_ITEM_BY_ITEM = frozenset(("all-reduce", "all-gather", "reduce-scatter"))


def spoiled_results(
    program: bytes, report: list[int], spoiled: list[int]
) -> Sequence[tuple[int, int | str]]:
    """`Explain` in csrc/pjrt/failures.h. `report` is empty if no check of the program failed."""
    find = _spoiled_results if report else _known_results
    return find(program, tuple(report), tuple(spoiled))


def _spoiled_results(
    program: bytes, report: tuple[int, ...], spoiled: tuple[int, ...]
) -> list[tuple[int, int | str]]:
    module = proto.Module.FromString(program)
    layout, signature = Layout(module), module.host_program_shape
    packed = signature.parameters and signature.parameters[0].tuple_shapes
    arguments: list[Cause] = [None] * len(packed or signature.parameters)
    for position in spoiled:
        arguments[position] = position
    entry = layout.computations[module.entry_computation_id]
    result = _follow(entry, [arguments] if packed else arguments, report, layout)
    causes = (_first(_item(result, i)) for i in range(len(signature.result.tuple_shapes) or 1))
    return [(position, cause) for position, cause in enumerate(causes) if cause is not None]


# A loop may go on with spoiled tensors. A message is not kept, since the lines in it change.
_known_results = functools.lru_cache(maxsize=4)(_spoiled_results)


def _first(cause: Cause) -> Cause:
    if not isinstance(cause, list):
        return cause
    return next((found for found in map(_first, cause) if found is not None), None)


def _item(cause: Cause, index: int) -> Cause:
    return cause[index] if isinstance(cause, list) else cause


def _either(first: Cause, second: Cause) -> Cause:
    if lists := [each for each in (first, second) if isinstance(each, list)]:
        return [_either(_item(first, i), _item(second, i)) for i in range(len(lists[0]))]
    return second if first is None else first


def _follow(
    computation: Any, arguments: list[Cause], records: Sequence[int], layout: Layout
) -> Any:
    causes: dict[int, Cause] = {}
    start = 0
    for each in computation.instructions:
        operands = [causes[operand] for operand in each.operand_ids]
        own = records[start : (start := start + layout.length_in(each))] if records else ()
        if each.opcode == "parameter":
            causes[each.id] = arguments[each.parameter_number]
        else:
            causes[each.id] = _cause_of(each, operands, own, layout)
    return causes[computation.root_id]


def _cause_of(instruction: Any, operands: list[Cause], records: Any, layout: Layout) -> Cause:
    if checks.is_mark(instruction):
        # If the values were spoiled already, the check's failure is only a consequence.
        cause = operands[0]
        if cause is None and records and records[0] != checks.PASSED:
            cause = checks.message_of(instruction, records)
        return [_either(operand, cause) for operand in operands]
    match instruction.opcode:
        case "tuple":
            return operands
        case "get-tuple-element":
            return _item(operands[0], instruction.tuple_index)
        case "opt-barrier":
            return operands[0]
        case "call":
            return _follow(layout.callees(instruction)[0], operands, records, layout)
        case "while":
            step, condition = (layout.computations[i] for i in instruction.called_computation_ids)
            state, before = operands[0], object()
            while state != before:
                before, state = state, _either(state, _follow(step, [state], records, layout))
            return _either(state, _follow(condition, [state], (), layout))
        case "conditional":
            cause = operands[0]
            for branch, argument in zip(layout.callees(instruction), operands[1:], strict=True):
                cause = _either(cause, _follow(branch, [argument], records, layout))
                records = records[layout.length_of(branch) :]
            return cause
        case opcode if opcode in _ITEM_BY_ITEM and len(operands) > 1:
            return operands
    return _first(operands)
