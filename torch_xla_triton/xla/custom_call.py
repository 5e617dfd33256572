"""One HLO custom call, as plain data and as a lazy node."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_xla_triton.xla import proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES, Array

# Values of CustomCallApiVersion.
BUILT_IN, TYPED_FFI = 2, 4


@dataclass(frozen=True)
class CustomCall:
    target: str
    # What profiles and HLO dumps call it.
    name: str
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    attributes: str
    # (operand, result) pairs that share memory.
    aliases: tuple[tuple[int, int], ...] = ()
    has_side_effect: bool = False
    # torch_xla takes a node's device from its first input. So a call with no operands gets an
    # unused input of this type.
    anchor: Array | None = None
    api_version: int = TYPED_FFI

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return xlac.apply_computation(self.computation, self.type_names, inputs)

    @functools.cached_property
    def computation(self) -> Any:
        return xlac.computation_from_proto(self.name, self._module().SerializeToString())

    @functools.cached_property
    def type_names(self) -> tuple[str, ...]:
        return tuple(ELEMENT_TYPES[array.dtype].name for array in self._inputs)

    @property
    def _inputs(self) -> tuple[Array, ...]:
        return (self.anchor,) if self.anchor else self.operands

    @property
    def _identifier(self) -> str:
        return re.sub(r"[^A-Za-z0-9_]|^(?![A-Za-z])", "_", self.name)

    def instruction(self, call_id: int, operand_ids: Sequence[int], as_tuple: bool) -> Any:
        results = [array.to_proto() for array in self.results]
        return proto.Instruction(
            # XLA aborts on a name that does not end in its id.
            name=f"{self._identifier}.{call_id}",
            id=call_id,
            opcode="custom-call",
            shape=proto.tuple_shape(results) if as_tuple else results[0],
            metadata={"op_type": self.target, "op_name": self._identifier},
            operand_ids=operand_ids,
            custom_call_target=self.target,
            custom_call_api_version=self.api_version,
            custom_call_has_side_effect=self.has_side_effect,
            backend_config=self.attributes,
            constrain_layout=True,
            operand_shapes_with_layout=[array.to_proto() for array in self.operands],
            output_operand_aliasing=[
                {"operand_index": operand, "output_shape_index": [output] if as_tuple else []}
                for operand, output in self.aliases
            ],
        )

    @staticmethod
    def from_instruction(call: Any) -> "CustomCall":
        return CustomCall(
            target=call.custom_call_target,
            name=call.name,
            operands=tuple(map(Array.from_proto, call.operand_shapes_with_layout)),
            results=tuple(map(Array.from_proto, call.shape.tuple_shapes or [call.shape])),
            attributes=call.backend_config,
            aliases=tuple(
                (alias.operand_index, next(iter(alias.output_shape_index), 0))
                for alias in call.output_operand_aliasing
            ),
            has_side_effect=call.custom_call_has_side_effect,
        )

    def _module(self) -> Any:
        inputs = [array.to_proto() for array in self._inputs]
        operand_ids = range(1, len(self.operands) + 1)
        call = self.instruction(len(inputs) + 1, operand_ids, len(self.results) > 1)
        return proto.module_of(self._identifier, inputs, call)

    def to_json(self) -> str:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return json.dumps(fields, default=lambda dtype: str(dtype).removeprefix("torch."))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> "CustomCall":
        def array(shape: list[int], dtype: str, order: list[int] | None) -> Array:
            return Array(tuple(shape), getattr(torch, dtype), tuple(order) if order else None)

        fields = json.loads(text)
        for name in ("operands", "results"):
            fields[name] = tuple(array(*item) for item in fields[name])
        fields["aliases"] = tuple(map(tuple, fields["aliases"]))
        fields["anchor"] = fields["anchor"] and array(*fields["anchor"])
        return CustomCall(**fields)
