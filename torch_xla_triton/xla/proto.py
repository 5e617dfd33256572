"""The fields of XLA's protocol buffers that we read or write. No run-time dependency ships them."""

import itertools
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A shape's element type.
_TUPLE = 13
# The precisions that XLA calls HIGH and HIGHEST. EXACT also turns off float8's fast accumulation.
TF32, EXACT = 1, 2

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "int": _Field.TYPE_INT64,
    "bool": _Field.TYPE_BOOL,
    "string": _Field.TYPE_STRING,
    "bytes": _Field.TYPE_BYTES,
}
# message -> field -> (number, type), with a * after the type of a repeated field
_MESSAGES = {
    "Layout": {"minor_to_major": (1, "int*"), "tail_padding_alignment": (16, "int")},
    "Shape": {
        "element_type": (2, "int"),
        "dimensions": (3, "int*"),
        "tuple_shapes": (4, "Shape*"),
        "layout": (5, "Layout"),
        "is_dynamic_dimension": (6, "bool*"),
    },
    "ProgramShape": {
        "parameters": (1, "Shape*"),
        "result": (2, "Shape"),
        "parameter_names": (3, "string*"),
    },
    "Metadata": {"op_type": (1, "string"), "op_name": (2, "string")},
    "Sharding": {
        "kind": (1, "int"),
        "tiles": (3, "int*"),
        "devices": (4, "int*"),
        "items": (5, "Sharding*"),
        "ends_in_copies": (6, "bool"),
        "subgroup_kinds": (8, "int*"),
        "iota_shape": (9, "int*"),
        "iota_order": (10, "int*"),
    },
    "Alias": {"output_shape_index": (1, "int*"), "operand_index": (2, "int")},
    "DotDimensions": {
        "left_summed": (1, "int*"),
        "right_summed": (2, "int*"),
        "left_batch": (3, "int*"),
        "right_batch": (4, "int*"),
    },
    # A packed list of floats is their bytes.
    "Literal": {
        "shape": (1, "Shape"),
        "flags": (2, "bool*"),
        "u8s": (3, "bytes"),
        "s32s": (4, "int*"),
        "numbers": (5, "int*"),
        "f32s": (8, "bytes"),
        "f64s": (9, "bytes"),
        "f16s": (11, "bytes"),
        "bf16s": (13, "bytes"),
    },
    "Slice": {"start": (1, "int"), "limit": (2, "int"), "stride": (3, "int")},
    "Gather": {
        "offset_dims": (1, "int*"),
        "collapsed_slice_dims": (2, "int*"),
        "start_index_map": (3, "int*"),
        "index_vector_dim": (4, "int"),
        "operand_batching_dims": (5, "int*"),
    },
    "Scatter": {
        "update_window_dims": (1, "int*"),
        "inserted_window_dims": (2, "int*"),
        "indexed_dims": (3, "int*"),
        "index_vector_dim": (4, "int"),
        "input_batching_dims": (5, "int*"),
    },
    "WindowSide": {
        "size": (1, "int"),
        "stride": (2, "int"),
        "low": (3, "int"),
        "high": (4, "int"),
        "window_dilation": (5, "int"),
        "base_dilation": (6, "int"),
    },
    "Window": {"sides": (1, "WindowSide*")},
    "PaddedSide": {"low": (1, "int"), "high": (2, "int"), "interior": (3, "int")},
    "Padding": {"sides": (1, "PaddedSide*")},
    "Triangle": {
        "is_left": (1, "bool"),
        "is_lower": (2, "bool"),
        "is_unit": (3, "bool"),
        "transposition": (4, "int"),
    },
    "Convolution": {"result_feature": (10, "int")},
    "Precision": {"operands": (1, "int*")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "literal": (8, "Literal"),
        "parameter_number": (9, "int"),
        "tuple_index": (13, "int"),
        "dimensions": (14, "int*"),
        "window": (15, "Window"),
        "convolution": (16, "Convolution"),
        "slices": (17, "Slice*"),
        "padding": (21, "Padding"),
        "custom_call_target": (28, "string"),
        "dot_dimensions": (30, "DotDimensions"),
        "fft_type": (31, "int"),
        "fft_length": (32, "int*"),
        "gather": (33, "Gather"),
        "gather_slice_sizes": (34, "int*"),
        "id": (35, "int"),
        "operand_ids": (36, "int*"),
        "called_computation_ids": (38, "int*"),
        "sharding": (40, "Sharding"),
        "backend_config": (43, "string"),
        "scatter": (48, "Scatter"),
        "precision": (51, "Precision"),
        "constrain_layout": (56, "bool"),
        "operand_shapes_with_layout": (57, "Shape*"),
        "triangle": (59, "Triangle"),
        "comparison_direction": (63, "string"),
        "custom_call_has_side_effect": (65, "bool"),
        "indices_are_sorted": (67, "bool"),
        "unique_indices": (69, "bool"),
        "comparison_type": (72, "string"),
        "output_operand_aliasing": (74, "Alias*"),
        "custom_call_api_version": (77, "int"),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, "Instruction*"),
        "program_shape": (4, "ProgramShape"),
        "id": (5, "int"),
        "root_id": (6, "int"),
    },
    "Pairing": {
        "output_shape_index": (1, "int*"),
        "parameter_number": (2, "int"),
        "kind": (4, "int"),
    },
    "Pairings": {"entries": (1, "Pairing*")},
    "Donor": {"parameter_number": (1, "int"), "parameter_shape_index": (2, "int*")},
    "Donors": {"entries": (1, "Donor*")},
    "Module": {
        "name": (1, "string"),
        "entry_computation_name": (2, "string"),
        "computations": (3, "Computation*"),
        "host_program_shape": (4, "ProgramShape"),
        "id": (5, "int"),
        "entry_computation_id": (6, "int"),
        "input_output_alias": (8, "Pairings"),
        "result_sharding": (12, "Sharding"),
        "buffer_donor": (18, "Donors"),
    },
    "ModuleWithConfig": {"module": (1, "Module")},
    "OptionValue": {"text": (1, "string"), "flag": (2, "bool"), "number": (3, "int")},
    "Option": {"name": (1, "string"), "value": (2, "OptionValue")},
    "BuildOptions": {"partitions": (5, "int"), "shards_by_itself": (7, "bool")},
    "CompileOptions": {"build": (3, "BuildOptions"), "overrides": (7, "Option*")},
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.rstrip("*")
            label = _Field.LABEL_OPTIONAL if kind == declared else _Field.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".{kind}"
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_classes = _message_classes()
Instruction = _classes["Instruction"]
Module = _classes["Module"]
ModuleWithConfig = _classes["ModuleWithConfig"]
CompileOptions = _classes["CompileOptions"]


def entry_of(module: Any) -> Any:
    return next(each for each in module.computations if each.id == module.entry_computation_id)


def new_ids(module: Any) -> Iterator[int]:
    """Ids that no computation or instruction of the module has."""
    parts = (part for each in module.computations for part in (each, *each.instructions))
    return itertools.count(1 + max(part.id for part in parts))


def reached(computation: Any, computations: dict[int, Any]) -> set[int]:
    """The ids of the computations that it calls, directly or not."""
    found, waiting = set[int](), [computation]
    while waiting:
        new = {i for each in waiting.pop().instructions for i in each.called_computation_ids}
        waiting += [computations[each] for each in new - found]
        found |= new
    return found


def tuple_shape(shapes: list[Any]) -> dict[str, Any]:
    return {"element_type": _TUPLE, "tuple_shapes": shapes}


def replace_instructions(computation: Any, body: list[Any]) -> None:
    del computation.instructions[:]
    computation.instructions.extend(body)


def module_of(name: str, inputs: list[dict[str, Any]], root: Any) -> Any:
    """One instruction, whose id follows those of its parameters. They have these shapes."""
    computation_id = root.id + 1
    parameters = [
        {
            "name": f"p.{i + 1}",
            "id": i + 1,
            "opcode": "parameter",
            "shape": shape,
            "parameter_number": i,
        }
        for i, shape in enumerate(inputs)
    ]
    signature = {
        "parameters": inputs,
        "parameter_names": [f"p{i}" for i in range(len(inputs))],
        "result": root.shape,
    }
    computation = {
        "name": f"call_{name}.{computation_id}",
        "id": computation_id,
        "instructions": [*parameters, root],
        "root_id": root.id,
        "program_shape": signature,
    }
    return Module(
        name=computation["name"],
        id=computation_id,
        computations=[computation],
        entry_computation_name=computation["name"],
        entry_computation_id=computation_id,
        host_program_shape=signature,
    )
