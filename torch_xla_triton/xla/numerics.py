"""XLA's instructions for Fourier transforms and matrices, which torch_xla has no operators for."""

from typing import Any, Literal

import torch
from torch_xla.core import xla_builder

from torch_xla_triton.xla import proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, Array
from torch_xla_triton.xla.custom_call import BUILT_IN, CustomCall

# The values of XLA's FftType, in order.
Transform = Literal["FFT", "IFFT", "RFFT", "IRFFT"]
_TRANSFORMS = ("FFT", "IFFT", "RFFT", "IRFFT")
_NO_TRANSPOSITION = 1


def _array(tensor: torch.Tensor) -> Array:
    return Array(tuple(tensor.shape), tensor.dtype)


def _types(operands: list[torch.Tensor]) -> tuple[str, ...]:
    return tuple(ELEMENT_TYPES[operand.dtype].name for operand in operands)


def _apply(opcode: str, operands: list[torch.Tensor], result: Array, **fields: Any) -> torch.Tensor:
    """This builds the computation each time, so its callers are nodes."""
    name, own_id = opcode.replace("-", "_"), len(operands) + 1
    instruction = proto.Instruction(
        name=f"{opcode}.{own_id}",
        id=own_id,
        opcode=opcode,
        shape=result.to_proto(),
        operand_ids=range(1, own_id),
        **fields,
    )
    module = proto.module_of(name, [_array(each).to_proto() for each in operands], instruction)
    computation = xlac.computation_from_proto(name, module.SerializeToString())
    return xlac.apply_computation(computation, _types(operands), operands)[0]


def fourier(kind: Transform, tensor: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """Over the last dimensions, at most three. The inverses divide by the number of points."""
    dtype = tensor.dtype.to_real() if kind == "IRFFT" else tensor.dtype.to_complex()
    last = lengths[-1] // 2 + 1 if kind == "RFFT" else lengths[-1]
    result = Array((*tensor.shape[:-1], last), dtype)
    return _apply("fft", [tensor], result, fft_type=_TRANSFORMS.index(kind), fft_length=lengths)


def triangular_solve(matrices: torch.Tensor, sides: torch.Tensor, **triangle: bool) -> torch.Tensor:
    """`triangle` has the flags of that message in proto.py. Batches are not broadcast."""
    options = {**triangle, "transposition": _NO_TRANSPOSITION}
    return _apply("triangular-solve", [matrices, sides], _array(sides), triangle=options)


def reflections(matrices: torch.Tensor) -> list[torch.Tensor]:
    """LAPACK's `geqrf`. XLA's compiler expands this call into loops, on every back end."""
    weights = Array((*matrices.shape[:-2], min(matrices.shape[-2:])), matrices.dtype)
    given = _array(matrices)
    return CustomCall("Qr", "qr", (given,), (given, weights), "", api_version=BUILT_IN)([matrices])


def slice_at(tensor: torch.Tensor, dim: int, position: torch.Tensor) -> torch.Tensor:
    """`narrow(dim, position, 1)`, for an int32 position on the device that is within bounds."""

    def take(whole: Any, start: Any) -> Any:
        starts, sizes = [xlac.scalar(whole.builder(), 0, "s32")] * tensor.dim(), list(tensor.shape)
        starts[dim], sizes[dim] = start, 1
        return whole.dynamic_slice(starts, sizes)

    types = _types(operands := [tensor, position])
    shapes = list(map(xla_builder.mkshape, types, (tensor.shape, ())))
    computation = xla_builder.create_computation("slice_at", take, shapes)
    return xlac.apply_computation(computation, types, operands)[0]
