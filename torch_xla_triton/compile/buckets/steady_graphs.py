"""Keeps using a graph that has served several steps, after a batch of another size has come.

Dynamo tries its newest graph first. After the short batch that ends an epoch, that one has a symbol
for the batch's size, and would take the full batches too: padded, and compiled once more.

A checkpoint's recomputation likewise keeps the graph of its first pass. See checkpoints.py.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.guards import CheckFunctionManager

from torch_xla_triton import _tensors
from torch_xla_triton.compile.buckets import checkpoints
from torch_xla_triton.patching import Function, patch

_STEADY_STEPS = 3

# By Dynamo's id for each compilation.
_graphs: weakref.WeakValueDictionary[Any, "Counted"] = weakref.WeakValueDictionary()


def current_function() -> int | None:
    """Dynamo's number for the function that it is compiling."""
    own = torch._guards.CompileContext.current_compile_id()
    return own.frame_id if own else None


class Counted:
    """A forward graph that Dynamo is compiling, which counts the steps that it is called in."""

    def __init__(self, run: Function, has_symbols: bool) -> None:
        self._boxed_call = True
        self.run, self.has_symbols, self.function = run, has_symbols, current_function()
        self.steps, self._last_step = 0, -1
        _graphs[torch._guards.CompileContext.current_compile_id()] = self

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if (step := _tensors.last_settled()) != self._last_step:
            self.steps, self._last_step = self.steps + 1, step
        checkpoints.note(self.function, checkpoints.Note(self.run))
        return self.run(inputs)


def _earlier_graphs(entry: Any, arguments: dict[str, Any]) -> Iterator[tuple[Counted, Any]]:
    """Each with its guards, from the function's latest `entry` in Dynamo's cache."""
    while entry is not None:
        # If its guards hold now, Dynamo has passed it over, as for another back end's.
        if (graph := _graphs.get(entry.compile_id)) and not entry.guard_manager.check(arguments):
            yield graph, entry.guard_manager
        entry = entry.next


@patch(CheckFunctionManager, "__init__", cause=__doc__)
def prefer_steady_graphs(make_guards: Function) -> Function:
    @functools.wraps(make_guards)
    def wrapper(self: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        make_guards(self, code, output, *args, **kwargs)
        graph = _graphs.get(torch._guards.CompileContext.current_compile_id())
        latest = args[0] if args else kwargs.get("cache_entry")
        if graph is None:
            return
        earlier = [
            (each, guards)
            for each, guards in _earlier_graphs(latest, output.local_scope)
            if graph.has_symbols or each.has_symbols
        ]
        steady = [g for each, g in earlier if graph.has_symbols and each.steps >= _STEADY_STEPS]
        by_program, function = {each.run: guards for each, guards in earlier}, graph.function

        def is_its_turn(arguments: dict[str, Any]) -> bool:
            first = checkpoints.first_pass(function)
            if first is not None and first.program in by_program:
                return not by_program[first.program].check(arguments)
            return not any(guards.check(arguments) for guards in steady)

        if earlier:
            message = "False  # An earlier graph takes this call."
            self.guard_manager.root.add_lambda_guard(is_its_turn, [message])

    return wrapper
