"""Finds out whether a program spends its time on a softmax."""

import math

from torch_xla_triton.xla import proto

# Below this, a pass over the elements costs about as much as starting a kernel.
_LARGE = 1 << 20


def has_large(program: bytes) -> bool:
    """`program` is an HloModuleProto. A softmax is known by the maximum that it starts with."""
    if b"maximum" not in program:
        return False
    computations = proto.Module.FromString(program).computations
    maxima = {c.id for c in computations if c.instructions[-1].opcode == "maximum"}
    for computation in computations:
        inputs = {
            instruction.operand_ids[0]
            for instruction in computation.instructions
            if instruction.opcode == "reduce" and instruction.called_computation_ids[0] in maxima
        }
        shapes = (each.shape for each in computation.instructions if each.id in inputs)
        if any(math.prod(shape.dimensions) >= _LARGE for shape in shapes):
            return True
    return False
