"""Refuses to run a compiled graph whose kernels write to an input that it cannot see truly.

To a compiler, every XLA view is contiguous and starts at 0. It cannot tell how two of them overlap,
or whether `contiguous()` would copy one, and it does not compile again when that changes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph

from torch_xla_triton.tensors import geometry, storage
from torch_xla_triton.tracing import traced

Function = Callable[..., Any]

GRAPH = OutputGraph


def check_written_inputs(call_user_compiler: Function) -> Function:
    """Wraps the method with which Dynamo hands a graph to its back end."""

    @functools.wraps(call_user_compiler)
    def wrapper(self: Any, module: torch.fx.GraphModule, examples: list[Any]) -> Function:
        inputs = module.graph.find_nodes(op="placeholder")
        writers = {
            position: writer
            for position, node in enumerate(inputs)
            if (writer := traced.writer_of(node.meta.get("example_value")))
        }
        if not writers:
            return call_user_compiler(self, module, examples)
        names = [node.meta["grapharg"].source.name() for node in inputs]
        _check(examples, writers, names)
        compiled = call_user_compiler(self, module, examples)

        def checked(*args: Any) -> Any:
            _check(args, writers, names)
            return compiled(*args)

        return checked

    return wrapper


def _check(args: Sequence[Any], writers: dict[int, str], names: Sequence[str]) -> None:
    for position, writer in writers.items():
        arg = args[position]
        is_part = storage.is_lazy(arg) and not geometry.is_whole(arg)
        if is_part and not geometry.is_contiguous_on_cuda(arg):
            raise NotImplementedError(
                f"{writer} to {names[position]}, an input of a compiled function that is not"
                " contiguous. Pass its base and take the view inside the function, or a clone()."
            )
    written = {id(args[position].untyped_storage()): position for position in writers}
    for position, arg in enumerate(args):
        if not (isinstance(arg, torch.Tensor) and arg.device.type == "xla"):
            continue
        other = written.get(id(arg.untyped_storage()), position)
        if other != position:
            raise NotImplementedError(
                f"{writers[other]} to {names[other]}, an input of a compiled function that shares"
                f" memory with the input {names[position]}. Pass their base and take the views"
                " inside the function, or pass a clone()."
            )
