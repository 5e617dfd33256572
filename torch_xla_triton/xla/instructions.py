"""Single HLO instructions that no operator of torch_xla's gives."""

import functools
from typing import Any

import torch
from torch_xla.core import xla_builder

from torch_xla_triton.xla import proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, Array

Sizes = tuple[int, ...]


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
def _extreme(operand: Array, dims: Sizes, largest: bool) -> Any:
    element = ELEMENT_TYPES[operand.dtype].name
    builder = xla_builder.create_builder("extreme")
    values = xla_builder.mkparam(builder, 0, xla_builder.mkshape(element, operand.shape))
    start = xlac.scalar(builder, -torch.inf if largest else torch.inf, element)
    combine = xla_builder.Op.max if largest else xla_builder.Op.min
    return values.reduce(start, combine, dims).build("extreme")


def extreme(tensor: torch.Tensor, dims: Sizes, largest: bool) -> torch.Tensor:
    """The maximum or minimum of floats, starting from an infinity. `dims` are dropped."""
    computation = _extreme(Array(tuple(tensor.shape), tensor.dtype), dims, largest)
    return xlac.apply_computation(computation, (ELEMENT_TYPES[tensor.dtype].name,), [tensor])[0]


def reinterpret(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor's bytes as another type. The elements are in row-major order, in any shape."""
    shape = tuple(tensor.shape)
    # XLA joins the last dimension into a wider type, and splits a narrower one off as a new one.
    if dtype.itemsize > tensor.itemsize:
        joined = dtype.itemsize // tensor.itemsize
        shape = (
            (*shape[:-1], shape[-1] // joined)
            if shape[-1] % joined == 0
            else (tensor.numel() // joined,)
        )
        tensor = tensor.view(*shape, joined)
    elif dtype.itemsize < tensor.itemsize:
        shape = (*shape, tensor.itemsize // dtype.itemsize)
    return apply("bitcast-convert", [tensor], Array(shape, dtype))


@functools.lru_cache(maxsize=1024)
def _window_maxima(shape: Sizes, window: Sizes, stride: Sizes) -> Any:
    builder = xla_builder.create_builder("window_maxima")
    values = xla_builder.mkparam(builder, 0, xla_builder.mkshape("s64", shape))
    start = xla_builder.Op.scalar(builder, torch.iinfo(torch.int64).min, "s64")
    ones = (1,) * (len(shape) - len(window))
    maxima = values.reduce_window(start, xla_builder.Op.max, ones + window, ones + stride)
    return maxima.build("window_maxima")


def window_maxima(tensor: torch.Tensor, window: Sizes, stride: Sizes) -> torch.Tensor:
    """Max pooling of int64, which PyTorch's refuses: over the last dimensions, with no padding."""
    computation = _window_maxima(tuple(tensor.shape), window, stride)
    return xlac.apply_computation(computation, ("s64",), [tensor])[0]
