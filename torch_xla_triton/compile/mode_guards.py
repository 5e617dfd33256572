"""Makes Dynamo compile again under other settings. See Note [Modes]."""

import functools
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch.utils._pytree import tree_leaves

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import modes


@patch(OutputGraph, "call_user_compiler")
def guard_xla_graphs(call_user_compiler: Function) -> Function:
    """Dynamo's guards leave out cuDNN's settings and the choice among attention's back ends."""

    @functools.wraps(call_user_compiler)
    def wrapper(self: Any, module: torch.fx.GraphModule, examples: list[Any]) -> Function:
        values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if not self.export and any(getattr(value, "is_xla", False) for value in values):
            function = AttrSource(self.root_tx.import_source(modes.__name__), "of_operators")
            install_guard(CallFunctionNoArgsSource(function).make_guard(GuardBuilder.EQUALS_MATCH))
        return call_user_compiler(self, module, examples)

    return wrapper
