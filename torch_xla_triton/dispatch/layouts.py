"""Installs each operator's rule of Note [Layouts]."""

from typing import Any

import torch

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Rule
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage

_FROM_ONE_INPUT = (Rule.LIKE_INPUT, Rule.INPUT_FORMAT, Rule.LIKE_INPUT_FORMAT)


@registry.sweep(Stage.LAYOUT)
def _follow_rules() -> None:
    """With none declared, a pointwise operator's layout follows its inputs. Others' is unknown."""
    for name, schema in kernels.basic_operators():
        if not _makes_new_tensors(schema):
            continue
        declaration = registry.inherited(name, Stage.LAYOUT)
        rule, deciding = declaration.value if declaration else (_default_rule(schema), None)
        if rule == Rule.ROW_MAJOR:
            continue
        names = [argument.name for argument in schema.arguments]
        if deciding is None and rule in _FROM_ONE_INPUT:
            deciding = ["self" if "self" in names else names[0]]
        # With no positions, all the tensors decide.
        positions = [names.index(argument) for argument in deciding or () if argument in names]
        _tensors.follow_rule(name, "Functionalize", rule, positions)


def _default_rule(schema: Any) -> Rule:
    tags = torch._C._get_operation_overload(schema.name, schema.overload_name)[2]
    return Rule.POINTWISE if torch.Tag.pointwise in tags else Rule.UNKNOWN


def _makes_new_tensors(schema: Any) -> bool:
    arguments = schema.arguments
    inputs = [argument for argument in arguments if not argument.is_out]
    results = (result for result in schema.returns if "Tensor" in str(result.type))
    is_new = any(len(inputs) < len(arguments) or not result.alias_info for result in results)
    return is_new and any("Tensor" in str(argument.type) for argument in inputs)
