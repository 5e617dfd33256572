"""What a program will allocate, as far as its HLO tells."""

import collections
import math
from typing import Any

from torch_xla_triton.xla.arrays import ELEMENT_TYPES

_ITEM_SIZES = {element.number: dtype.itemsize for dtype, element in ELEMENT_TYPES.items()}
_NO_DONOR = -1


def _bytes(shape: Any) -> int:
    own = math.prod(shape.dimensions) * _ITEM_SIZES.get(shape.element_type, 0)
    return own + sum(map(_bytes, shape.tuple_shapes))


def results(module: Any) -> list[tuple[int, int]]:
    """Each result's bytes, with the number of the parameter whose buffer it may take, or -1."""
    signature = module.host_program_shape
    paired = {
        next(iter(pair.output_shape_index), 0): pair.parameter_number
        for pair in module.input_output_alias.entries
    }
    # XLA gives each of the other donors to a result of the same size.
    unpaired = collections.defaultdict(list)
    for donor in module.buffer_donor.entries:
        number, shape = donor.parameter_number, signature.parameters[donor.parameter_number]
        for number in donor.parameter_shape_index:  # torch_xla packs thousands into one tuple.
            shape = shape.tuple_shapes[number]
        unpaired[_bytes(shape)].append(number)

    def donor_of(position: int, size: int) -> int:
        if position in paired:
            return paired[position]
        return unpaired[size].pop() if unpaired[size] else _NO_DONOR

    sizes = map(_bytes, signature.result.tuple_shapes or [signature.result])
    return [(size, donor_of(position, size)) for position, size in enumerate(sizes)]


def for_tuning(module: Any) -> int:
    """The most bytes that XLA allocates to time one product or convolution on new buffers."""
    most = 0
    for computation in module.computations:
        tuned = [each for each in computation.instructions if each.opcode in ("dot", "convolution")]
        shapes = {each.id: each.shape for each in computation.instructions} if tuned else {}
        for each in tuned:
            most = max(most, sum(_bytes(shapes[value]) for value in (each.id, *each.operand_ids)))
    return most
