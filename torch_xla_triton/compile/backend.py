"""The back end of `torch.compile` for XLA tensors.

AOTAutograd gives it a forward and a backward graph, and each becomes a node (see Note [Nodes]).
Calling a compiled function therefore runs nothing: it adds to the lazy graph, as the optimizer then
does, and the next sync runs the whole step as one program.
"""

from typing import Any

import torch
import torch_xla
from torch._dynamo.backends import registry, torchxla
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile import partitioning, result_views
from torch_xla_triton.compile.buckets import ladder
from torch_xla_triton.compile.buckets import program as in_buckets
from torch_xla_triton.compile.kernels import changing_scalars
from torch_xla_triton.compile.programs import Program
from torch_xla_triton.compile.tracing import aot
from torch_xla_triton.ops import dropout
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import modes, xlac

NAME = "xla_triton"
# The names of torch_xla's back end, which the import of `torchxla` has registered.
_TORCH_XLAS = "openxla", torchxla.openxla_eval.__name__

# The seeds become a step of their own, so that a checkpoint can keep them and recompute the mask.
_DECOMPOSITIONS = {torch.ops.aten.native_dropout.default: dropout.dropout_with_mask}


def xla_triton(module: torch.fx.GraphModule, examples: list[Any], **options: Any) -> Function:
    """`mode` and `options` are Inductor's, and mean nothing here."""
    if not _uses_xla(module):
        return torch._dynamo.lookup_backend("inductor")(module, examples)
    return _compile(module, examples, _forward, _backward)


def openxla(module: torch.fx.GraphModule, examples: list[Any], **options: Any) -> Function:
    """Runs each graph as it is called, so that a program needs no sync, as torch_xla's does."""
    if not _uses_xla(module):
        return module.forward
    return _compile(module, examples, _run_alone(_forward), _run_alone(_backward))


openxla._tags = ()  # type: ignore[attr-defined]


@at_init()
def register() -> None:
    """torch_xla's own back end loses pending values, so `openxla` takes its names.

    To compile, it runs the graph on its real inputs and then clears all that is pending. Its
    results also share buffers with its inputs.
    """
    torch._dynamo.register_backend(xla_triton, NAME)
    registry._COMPILER_FNS.update(dict.fromkeys(_TORCH_XLAS, openxla))


def _compile(
    module: torch.fx.GraphModule, examples: list[Any], forward: Function, backward: Function
) -> Function:
    return aot.compile_graph(
        module,
        examples,
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=partitioning.partition,
        decompositions=_DECOMPOSITIONS,
    )


def _forward(graph: torch.fx.GraphModule, examples: list[Any]) -> Function:
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    returned = metadata.num_forward_returns
    partitioning.save_old_values(graph.graph, returned, metadata.mutated_inp_runtime_indices)
    program = Program(graph, returned, result_views.take_last(graph.graph, returned))
    return in_buckets.forward(program, ladder.note_compilation())


def _backward(graph: torch.fx.GraphModule, examples: list[Any]) -> Function:
    outputs: Any = graph.graph.output_node().args[0]
    return in_buckets.backward(Program(graph, returned=len(outputs)))


def _run_alone(compile_graph: Function) -> Function:
    def compile_to_run_alone(graph: torch.fx.GraphModule, examples: list[Any]) -> Function:
        program = compile_graph(graph, examples)

        def run(inputs: list[Any]) -> list[Any]:
            _sync_if_allowed()
            results = program(inputs)
            _sync_if_allowed()
            return results

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_to_run_alone


def _sync_if_allowed() -> None:
    """A sync is not allowed while a step is being recorded, or under `full_graph=True`."""
    if xlac.may_execute():
        torch_xla.sync(reset_scope=False)


def _uses_xla(module: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(value, torch.Tensor) and storage.is_on_xla(value) for value in values)


@patch(torch._TorchCompileInductorWrapper, "__call__")
def take_xla_graphs(compile_with_inductor: Function) -> Function:
    """Inductor, the default back end of `torch.compile`, cannot compile for XLA."""

    def wrapper(self: Any, module: torch.fx.GraphModule, examples: list[Any]) -> Function:
        if _uses_xla(module):
            return xla_triton(module, examples)
        return compile_with_inductor(self, module, examples)

    return wrapper


@patch(torch._TorchCompileInductorWrapper, "__init__")
@patch(torch._TorchCompileWrapper, "__init__")
def restore_dynamic_shapes(init: Function) -> Function:
    """Importing torch_xla makes Dynamo compile again for every new size and number.

    A program here takes any sizes, so our back ends get PyTorch's own defaults back.
    """

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if self.compiler_name in ("inductor", NAME, *_TORCH_XLAS) and self.dynamic is not False:
            self.backend_ctx_ctor = changing_scalars.allowed

    return wrapper


@patch(OutputGraph, "call_user_compiler")
def guard_on_settings(call_user_compiler: Function) -> Function:
    """Dynamo's guards leave out cuDNN's settings and the choice among attention's back ends."""

    def wrapper(self: Any, module: torch.fx.GraphModule, examples: list[Any]) -> Function:
        if not self.export and _uses_xla(module):  # See Note [Modes].
            function = AttrSource(self.root_tx.import_source(modes.__name__), "of_operators")
            install_guard(CallFunctionNoArgsSource(function).make_guard(GuardBuilder.EQUALS_MATCH))
        return call_user_compiler(self, module, examples)

    return wrapper
