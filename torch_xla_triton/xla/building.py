"""Adds instructions to the computations of an HloModuleProto."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import Array

_FLOAT_LITERALS = {torch.float32: ("f32s", "<f"), torch.float64: ("f64s", "<d")}


def array(dtype: torch.dtype, *sizes: int) -> dict[str, Any]:
    return Array(sizes, dtype).to_proto()


class Body:
    """A computation's instructions, in order. The last is its root."""

    def __init__(self, new_ids: Iterator[int]) -> None:
        self.new_ids = new_ids
        self.instructions: list[Any] = []

    def add(self, opcode: str, shape: Any, *operands: Any, **fields: Any) -> Any:
        own_id = fields.pop("id", None) or next(self.new_ids)
        self.instructions.append(
            proto.Instruction(
                name=f"{opcode}.{own_id}",
                id=own_id,
                opcode=opcode,
                shape=shape,
                operand_ids=[operand.id for operand in operands],
                **fields,
            )
        )
        return self.instructions[-1]

    def parameter(self, shape: Any) -> Any:
        number = sum(each.opcode == "parameter" for each in self.instructions)
        return self.add("parameter", shape, parameter_number=number)

    def tuple(self, items: Sequence[Any], **fields: Any) -> Any:
        shape = proto.tuple_shape([item.shape for item in items])
        return self.add("tuple", shape, *items, **fields)

    def item(self, whole: Any, index: int, **fields: Any) -> Any:
        shape = whole.shape.tuple_shapes[index]
        return self.add("get-tuple-element", shape, whole, tuple_index=index, **fields)

    def call(self, computation: Any, *arguments: Any) -> Any:
        shape = computation.program_shape.result
        return self.add("call", shape, *arguments, called_computation_ids=[computation.id])

    def full(self, number: float, dtype: torch.dtype, *sizes: int) -> Any:
        """`dtype` is int64, float32 or float64."""
        literal: dict[str, Any] = {"numbers": [number]}
        if dtype in _FLOAT_LITERALS:
            field, code = _FLOAT_LITERALS[dtype]
            literal = {field: struct.pack(code, number)}
        scalar = self.add("constant", array(dtype), literal={"shape": array(dtype), **literal})
        return self.add("broadcast", array(dtype, *sizes), scalar) if sizes else scalar

    def compare(self, left: Any, direction: str, right: Any) -> Any:
        shape = array(torch.bool, *left.shape.dimensions)
        return self.add("compare", shape, left, right, comparison_direction=direction)

    def signature(self) -> dict[str, Any]:
        parameters = [each for each in self.instructions if each.opcode == "parameter"]
        parameters.sort(key=lambda each: each.parameter_number)
        return {
            "parameters": [each.shape for each in parameters],
            "parameter_names": [each.name for each in parameters],
            "result": self.instructions[-1].shape,
        }

    def computation(self, name: str) -> Any:
        own_id = next(self.new_ids)
        return proto.Module().computations.add(
            name=f"{name}.{own_id}",
            id=own_id,
            instructions=self.instructions,
            root_id=self.instructions[-1].id,
            program_shape=self.signature(),
        )


def module_of(computations: Sequence[Any]) -> Any:
    """Each comes after those that it calls, so the last is the entry."""
    entry = computations[-1]
    return proto.Module(
        name=entry.name,
        id=entry.id,
        computations=computations,
        entry_computation_name=entry.name,
        entry_computation_id=entry.id,
        host_program_shape=entry.program_shape,
    )
