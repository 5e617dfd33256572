"""Keeps a library's operator from reaching, through a table, a tensor that its graph changes.

A compiled graph changes copies, and writes its inputs back at its end. An address from before the
graph still names the original, so a read through it could be stale, and a write would be lost.
See Note [Tables of pointers].
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops import auto_functionalize as forms
from torch.utils._pytree import tree_leaves

from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.tables import contents
from torch_xla_triton.tensors import storage

# In a step's `meta`: the values of the graph that its tables may not name.
KEY = "outdated_tensors"
_OWN = ("aten", "prims", "torch_xla_triton")


def mark(graph: fx.Graph) -> None:
    """Call it while the graph still ends with a `copy_` to each input that it changes."""
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    for step in graph.nodes:
        target = step.target
        if target is forms.auto_functionalized_v2:
            copied = list(step.kwargs["_all_bases"])
        elif target is forms.auto_functionalized:
            names = forms.get_mutable_args(step.args[0])[0]
            copied = tree_leaves([step.kwargs[name] for name in names])
        elif isinstance(target, torch._ops.OpOverload) and target.namespace not in _OWN:
            copied = []
        else:
            continue
        changed = {copy.args[0] for copy in copies}.difference(step.all_input_nodes)
        if outdated := [*copied, *changed]:
            step.meta[KEY] = outdated


@contextlib.contextmanager
def refused(step: fx.Node, values: dict[fx.Node, Any]) -> Iterator[None]:
    def check(launch: Launch, tables: contents.Contents) -> None:
        tensors = (each for each in map(values.get, step.meta[KEY]) if each is not None)
        outdated = {each.untyped_storage()._cdata for each in tensors if storage.is_lazy(each)}
        for memory, _, leaf in tables.named.values():
            if memory.untyped_storage()._cdata in outdated:
                raise NotImplementedError(
                    launch.kernel.describe(
                        "points to a tensor that the compiled graph around it changes. Make the"
                        " table inside the operator, from its arguments, or call the operator"
                        " under torch.compiler.disable.",
                        leaf,
                    )
                )

    with contents.reported_to(check):
        yield
