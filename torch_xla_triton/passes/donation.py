"""Tells XLA which result each donated parameter becomes.

torch_xla only says that a parameter's buffer may be reused. XLA then pairs those with results of
the same size in order, and wherever that is not a tensor's own new value, it has to keep or copy
the old one. An optimizer's step has hundreds of equal sizes.

The new value of a tensor is the result that is fewest elementwise steps away from it.
"""

from typing import Any

_MAY_ALIAS = 1
_MAX_STEPS = 12
# These can run in place, since each element of the result needs only that element of the operands.
_ELEMENTWISE = frozenset(
    (
        *("abs", "add", "and", "clamp", "convert", "divide", "maximum", "minimum", "multiply"),
        *("negate", "or", "reshape", "rsqrt", "select", "sqrt", "subtract", "xor"),
        "broadcast",  # torch_xla lowers `expand` to this, even if the shape stays the same.
    )
)
_UPDATING_FIRST_OPERAND = frozenset(("scatter", "dynamic-update-slice", "while"))

# Maps a parameter's number to how many elementwise steps lie between it and some value.
Distances = dict[int, int]
# A tuple has separate distances for each of its elements.
Origins = Distances | list[Distances]


def pair_donors(module: Any) -> None:
    donors = {donor.parameter_number: donor for donor in module.buffer_donor.entries}
    if len(donors) < 2 or any(donor.parameter_shape_index for donor in donors.values()):
        return
    roots: dict[int, Origins] = {}
    for computation in module.computations:  # Callees are listed before their callers.
        roots[computation.id] = _origins_of_root(computation, roots)
    results, signature = roots[module.entry_computation_id], module.host_program_shape
    if not isinstance(results, list):
        return

    candidates = sorted(
        (steps, result, parameter)
        for result, distances in enumerate(results)
        for parameter, steps in distances.items()
    )
    taken = set()
    for _, result, parameter in candidates:
        if parameter not in donors or result in taken:
            continue
        old, new = signature.parameters[parameter], signature.result.tuple_shapes[result]
        if old.element_type == new.element_type and old.dimensions == new.dimensions:
            taken.add(result)
            del donors[parameter]
            module.input_output_alias.entries.add(
                output_shape_index=[result], parameter_number=parameter, kind=_MAY_ALIAS
            )
    del module.buffer_donor.entries[:]
    for parameter in donors:
        module.buffer_donor.entries.add(parameter_number=parameter)


def _origins_of_root(computation: Any, roots: dict[int, Origins]) -> Origins:
    known: dict[int, Any] = {}
    for instruction in computation.instructions:
        operands = [known.get(value, {}) for value in instruction.operand_ids]
        if origins := _origins(instruction, operands, roots):
            known[instruction.id] = origins
    return known.get(computation.root_id, {})


def _origins(instruction: Any, operands: list[Any], roots: dict[int, Origins]) -> Origins:
    opcode = instruction.opcode
    if opcode == "parameter":
        return {} if instruction.shape.tuple_shapes else {instruction.parameter_number: 0}
    if opcode in _ELEMENTWISE:
        return _nearest([(distances, 1) for distances in operands])
    if opcode in _UPDATING_FIRST_OPERAND:
        return operands[0]
    if opcode == "tuple":
        return operands
    if opcode == "get-tuple-element":
        return operands[0][instruction.tuple_index] if isinstance(operands[0], list) else {}
    if opcode == "call":
        inner = roots[instruction.called_computation_ids[0]]
        if not inner:  # Also for a tuple that an instruction such as `sort` makes.
            return {}
        parts = inner if isinstance(inner, list) else [inner]
    elif opcode == "custom-call":
        parts = [{} for _ in instruction.shape.tuple_shapes or [None]]
        for alias in instruction.output_operand_aliasing:
            parts[next(iter(alias.output_shape_index), 0)] = {alias.operand_index: 0}
    else:
        return {}
    flat = (part if isinstance(part, dict) else {} for part in parts)  # Skips nested tuples.
    outer = [_nearest([(operands[i], steps) for i, steps in part.items()]) for part in flat]
    return outer if instruction.shape.tuple_shapes else outer[0]


def _nearest(ways: list[tuple[Distances, int]]) -> Distances:
    """Merges the operands' distances, each with a number of steps added, keeping the shortest."""
    nearest: Distances = {}
    for distances, added in ways:
        for parameter, steps in distances.items():
            if steps + added < nearest.get(parameter, _MAX_STEPS):
                nearest[parameter] = steps + added
    return nearest
