"""Keeps using a graph that has served several steps, after a batch of another size has come.

Dynamo tries its newest graph first. After the short batch that ends an epoch, that one has a symbol
for the batch's size, and would take the full batches too: padded, and compiled once more.
"""

import functools
import weakref
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, patch

_STEADY_STEPS = 3

# By Dynamo's id for each compilation.
_graphs: weakref.WeakValueDictionary[Any, "Counted"] = weakref.WeakValueDictionary()


class Counted:
    """A forward graph that Dynamo is compiling, which counts the steps that it is called in."""

    def __init__(self, run: Function, has_symbols: bool) -> None:
        self._boxed_call = True
        self._run, self.has_symbols = run, has_symbols
        self.steps, self._last_step = 0, -1
        _graphs[torch._guards.CompileContext.current_compile_id()] = self

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if (step := _tensors.last_settled()) != self._last_step:
            self.steps, self._last_step = self.steps + 1, step
        return self._run(inputs)


def _steady_guards(entry: Any, arguments: dict[str, Any]) -> list[Any]:
    """Of a function's earlier graphs, from its latest `entry` in Dynamo's cache."""
    found = []
    while entry is not None:
        graph = _graphs.get(entry.compile_id)
        # If its guards hold now, Dynamo has passed it over, as for another back end's.
        if graph and graph.steps >= _STEADY_STEPS and not entry.guard_manager.check(arguments):
            found.append(entry.guard_manager)
        entry = entry.next
    return found


@patch(CheckFunctionManager, "__init__", cause=__doc__)
def prefer_steady_graphs(make_guards: Function) -> Function:
    @functools.wraps(make_guards)
    def wrapper(self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        make_guards(self, code, output, *args, **kwargs)
        graph = _graphs.get(torch._guards.CompileContext.current_compile_id())
        latest = args[0] if args else kwargs.get("cache_entry")
        if graph and graph.has_symbols and (steady := _steady_guards(latest, output.local_scope)):
            self.guard_manager.root.add_lambda_guard(
                lambda arguments: not any(guards.check(arguments) for guards in steady),
                ["False  # An earlier graph takes this call."],
            )

    return wrapper
