"""Single HLO instructions that no operator of torch_xla's gives."""

import functools
from typing import Any

import torch
from torch_xla.core import xla_builder

from torch_xla_triton.xla import proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, Array


@functools.lru_cache(maxsize=1024)
def _computation(opcode: str, operands: tuple[Array, ...], result: Array, is_exact: bool) -> Any:
    *operand_ids, own_id = range(1, len(operands) + 2)
    instruction = proto.Instruction(
        name=f"{opcode}.{own_id}",
        id=own_id,
        opcode=opcode,
        shape=result.to_proto(),
        operand_ids=operand_ids,
    )
    if opcode == "dot":
        batch = range(len(result.shape) - 2)
        instruction.dot_dimensions.left_batch.extend(batch)
        instruction.dot_dimensions.right_batch.extend(batch)
        instruction.dot_dimensions.left_summed.append(len(batch) + 1)
        instruction.dot_dimensions.right_summed.append(len(batch))
    if is_exact:
        instruction.precision.operands.extend([proto.EXACT] * len(operands))
    name = opcode.replace("-", "_")
    module = proto.module_of(name, [operand.to_proto() for operand in operands], instruction)
    return xlac.computation_from_proto(name, module.SerializeToString())


def apply(
    opcode: str, operands: list[torch.Tensor], result: Array, is_exact: bool = False
) -> torch.Tensor:
    """A "dot" multiplies matrices, or batches of them."""
    arrays = tuple(Array(tuple(operand.shape), operand.dtype) for operand in operands)
    types = tuple(ELEMENT_TYPES[operand.dtype].name for operand in operands)
    computation = _computation(opcode, arrays, result, is_exact)
    return xlac.apply_computation(computation, types, operands)[0]


@functools.lru_cache(maxsize=1024)
def _extreme(operand: Array, dims: tuple[int, ...], largest: bool) -> Any:
    element = ELEMENT_TYPES[operand.dtype].name
    builder = xla_builder.create_builder("extreme")
    values = xla_builder.mkparam(builder, 0, xla_builder.mkshape(element, operand.shape))
    start = xlac.scalar(builder, -torch.inf if largest else torch.inf, element)
    combine = xla_builder.Op.max if largest else xla_builder.Op.min
    return values.reduce(start, combine, dims).build("extreme")


def extreme(tensor: torch.Tensor, dims: tuple[int, ...], largest: bool) -> torch.Tensor:
    """The maximum or minimum of floats, starting from an infinity. `dims` are dropped."""
    computation = _extreme(Array(tuple(tensor.shape), tensor.dtype), dims, largest)
    return xlac.apply_computation(computation, (ELEMENT_TYPES[tensor.dtype].name,), [tensor])[0]
