"""Keeps the memory that a compiled graph's results share with its inputs and with each other.

Each result of a node is a tensor of its own. So the views that lead to such a result are taken
again after the node, from the tensor that they start from.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx


def _is_view(step: Any) -> bool:
    if step.target is operator.getitem:
        return _is_view(step.args[0])
    return getattr(step.target, "is_view", False)


def _steps_to(result: Any) -> list[fx.Node]:
    """The tensor that `result` is a view of, and then each view on the way."""
    return [*_steps_to(result.args[0]), result] if _is_view(result) else [result]


def take_last(graph: fx.Graph, returned: int) -> list[fx.Node]:
    """Moves the views behind the first `returned` results to the graph's end, and lists them."""
    end: Any = graph.output_node()
    outputs = list(end.args[0])
    chains = {
        position: _steps_to(result)
        for position, result in enumerate(outputs[:returned])
        if isinstance(result, fx.Node)
    }
    sharers = Counter(chain[0] for chain in chains.values())
    copies: dict[fx.Node, Any] = {}
    with graph.inserting_before(end):
        for position, (base, *views) in chains.items():
            if views and (base.op == "placeholder" or sharers[base] > 1):
                for view in views:
                    if view not in copies:
                        copies[view] = graph.node_copy(view, lambda step: copies.get(step, step))
                outputs[position] = copies[views[-1]]
    end.args = (tuple(outputs),)
    for view in reversed(copies):
        if view.target is torch.ops.aten.as_strided.default:
            # Outside a node the base has its layout, so strided_steps.py is not needed.
            copies[view].target = torch.as_strided
        if _steps_to(view)[0].op != "placeholder" and view.target is not operator.getitem:
            # A graph runs under `no_grad`, and autograd refuses writes to views made in that mode.
            copies[view].target = torch.enable_grad()(copies[view].target)
        if not view.users:
            graph.erase_node(view)
    return list(copies.values())
