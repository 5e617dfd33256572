"""The precision of the products and convolutions in an HloModuleProto.

Where an instruction names none, XLA multiplies float32 in TF32. That is PyTorch's default for a
convolution, but not for a product, so `make_products_exact` runs on every program. The other
functions edit the node of a single call that is made under other settings than the defaults.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.proto import EXACT, TF32

_FLOAT32 = ELEMENT_TYPES[torch.float32].number
_SINGLE = (_FLOAT32, ELEMENT_TYPES[torch.complex64].number)
_NARROW = (ELEMENT_TYPES[torch.float16].number, ELEMENT_TYPES[torch.bfloat16].number)


def _in_single_precision(module: Any, opcode: str) -> Iterator[Any]:
    for computation in module.computations:
        instructions = computation.instructions
        found = [i for i in instructions if i.opcode == opcode and i.shape.element_type in _SINGLE]
        by_id = {each.id: each for each in instructions} if found else {}
        # A float32 result may come from narrower factors.
        yield from (i for i in found if by_id[i.operand_ids[0]].shape.element_type in _SINGLE)


def make_products_exact(module: Any) -> None:
    for dot in _in_single_precision(module, "dot"):
        if not any(dot.precision.operands):
            dot.precision.operands[:] = [EXACT, EXACT]


def allow_tf32_in_products(module: Any) -> None:
    for dot in _in_single_precision(module, "dot"):
        dot.precision.operands[:] = [TF32, TF32]


def make_convolutions_exact(module: Any) -> None:
    for convolution in _in_single_precision(module, "convolution"):
        convolution.precision.operands[:] = [EXACT, EXACT]


def round_products_once(module: Any) -> None:
    """cuBLAS may accumulate in the result's type, so a 16-bit result is computed as float32."""
    ids = proto.new_ids(module)
    for computation in module.computations:
        body = []
        for each in computation.instructions:
            if each.opcode == "dot" and each.shape.element_type in _NARROW:
                wide = proto.Instruction.FromString(each.SerializeToString())
                wide.id, wide.shape.element_type = next(ids), _FLOAT32
                wide.name = f"dot.{wide.id}"
                rounded = {"name": f"convert.{each.id}", "id": each.id, "shape": each.shape}
                body += [
                    wide,
                    proto.Instruction(opcode="convert", operand_ids=[wide.id], **rounded),
                ]
            else:
                body.append(each)
        proto.replace_instructions(computation, body)
