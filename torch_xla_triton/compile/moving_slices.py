"""A compiled graph's slices whose positions follow from an integer that changes between calls.

Inside a node they would be built in, and each value would compile. See Note [Positions].
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import positions, storage

_aten = torch.ops.aten


def _written(view: Function, whole: torch.Tensor, part: torch.Tensor, *where: Any) -> torch.Tensor:
    """Through a view, since only views can move."""
    result = whole.clone()
    view(result, *where).copy_(part)
    return result


_FUNCTIONS: dict[Any, Function] = {
    **{
        operator.default: operator.default
        for operator in (_aten.slice_backward, _aten.select_backward)
    },
    _aten.slice.Tensor: _aten.slice.Tensor,
    _aten.select.int: _aten.select.int,
    _aten.slice_scatter.default: functools.partial(_written, _aten.slice.Tensor),
    _aten.select_scatter.default: functools.partial(_written, _aten.select.int),
}


def symbols_of_sizes(graph: fx.Graph) -> set[Any]:
    """A symbol that is only in offsets is not among them."""
    values = tree_leaves([step.meta.get("val") for step in graph.nodes])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return set().union(*(free_symbols([*each.shape, *each.stride()]) for each in tensors))


def take_in_python(graph: fx.Graph, except_for: Collection[fx.Node]) -> None:
    """Gives each such slice a Python function, which makes it a live step."""
    sizes = symbols_of_sizes(graph)
    for step in graph.nodes:
        if step.target in _FUNCTIONS and step not in except_for and not step.kwargs:
            given = [source.meta.get("val") for source in step.all_input_nodes]
            numbers = [value for value in given if isinstance(value, torch.SymInt)]
            if not free_symbols(numbers) <= sizes and storage.is_on_xla(step.meta["val"]):
                step.target = _moving(_FUNCTIONS[step.target])


def _moving(function: Function) -> Function:
    def at_a_moving_position(*args: Any) -> torch.Tensor:
        with positions.mode(positions.Mode.MOVING):
            storage.unwrap(result := function(*args))  # A view would put off its work.
        return result

    return at_a_moving_position
