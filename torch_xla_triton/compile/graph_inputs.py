"""Keeps the memory around a compiled function's inputs as it is on CUDA.

A compiled graph takes each input as a value of its own. But a kernel or `as_strided` that is given
part of a storage can reach the rest, and a write to one input can change another. Such a call runs
Dynamo's graph operator by operator instead, which adds the same work to the same lazy graph, and
only takes longer to trace.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from torch_xla_triton import _tensors
from torch_xla_triton.compile.kernels import traced
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import geometry, storage
from torch_xla_triton.xla import counters


@patch(OutputGraph, "call_user_compiler", innermost=True)
def keep_memory_whole(call_user_compiler: Function) -> Function:
    """A compiled graph would lose the memory around its inputs, and that which they share."""

    def wrapper(self: Any, module: fx.GraphModule, examples: list[Any]) -> Function:
        needs = None if self.export else _Needs(module.graph)
        if not needs:
            return call_user_compiler(self, module, examples)
        # Back ends change the module that they are given.
        as_captured = fx.GraphModule(module, copy.deepcopy(module.graph))
        compiled = call_user_compiler(self, module, examples) if needs.are_met(examples) else None

        def run(*args: Any) -> Any:
            if compiled and needs.are_met(args):
                return compiled(*args)
            counters.add("TritonUncompiledCalls")
            return as_captured(*args)

        return run

    return wrapper


class _Needs:
    """The conditions on a graph's inputs under which each can be taken as a separate value."""

    def __init__(self, graph: fx.Graph) -> None:
        inputs = {
            position: value
            for position, node in enumerate(graph.find_nodes(op="placeholder"))
            for value in _tensors_of([node])
        }
        # A traced tensor starts at version 0. `x.data` counts its writes apart from `x`.
        written = {value.untyped_storage() for value in _tensors_of(graph.nodes) if value._version}
        written |= {value.untyped_storage() for value in inputs.values() if traced.writer_of(value)}
        strided = _storages_of_calls(graph, "as_strided")

        self._written = [i for i, value in inputs.items() if value.untyped_storage() in written]
        self._whole = [
            position
            for position, value in inputs.items()
            if traced.use_of(value) or value.untyped_storage() in strided
        ]
        self._are_impossible = _is_misread_by_aot(graph, list(inputs.values()), written)

    def __bool__(self) -> bool:
        return bool(self._written or self._whole or self._are_impossible)

    def are_met(self, args: Sequence[Any]) -> bool:
        whole = (args[i] for i in self._whole if i < len(args))
        tensors = (a for a in whole if isinstance(a, torch.Tensor) and storage.is_lazy(a))
        if self._are_impossible or not all(map(geometry.is_all_of_memory, tensors)):
            return False
        return not self._written or _tensors.are_alone_in_storages(args, self._written)


def _tensors_of(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return [value for value in values if storage.is_traced(value) and value.is_xla]


def _storages_of_calls(graph: fx.Graph, name: str) -> set[torch.UntypedStorage]:
    """The storages of the results of all calls whose names start with `name`."""
    calls = [
        node
        for node in graph.nodes
        if node.op in ("call_function", "call_method")
        and getattr(node.target, "__name__", str(node.target)).startswith(name)
    ]
    return {value.untyped_storage() for value in _tensors_of(calls)}


def _is_misread_by_aot(
    graph: fx.Graph, inputs: list[torch.Tensor], written: set[torch.UntypedStorage]
) -> bool:
    """Whether AOTAutograd would turn the graph's writes into ones that do something else."""
    # It cannot give an XLA tensor another storage, and zeroes what a written `unfold` leaves out.
    if _storages_of_calls(graph, "set_") or written & _storages_of_calls(graph, "unfold"):
        return True
    # With dynamic sizes, a returned view of a written input gets its offset from the new value.
    changed = written & {value.untyped_storage() for value in inputs}
    return any(
        result.untyped_storage() in changed
        and free_symbols(result)
        and not any(result is value for value in inputs)
        for result in _tensors_of(graph.output_node().all_input_nodes)
    )
