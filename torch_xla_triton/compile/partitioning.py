"""Splits a joint graph into its two passes, and decides what the backward pass computes again."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from torch_xla_triton.xla import xlac

_aten = torch.ops.aten
_PLAIN_PRODUCTS = (_aten.mm.default, _aten.addmm.default)
_PRODUCTS = (*_PLAIN_PRODUCTS, _aten._scaled_mm.default)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def behind_barrier(tensor: torch.Tensor) -> torch.Tensor:
    return xlac.behind_barrier([tensor])[0]


def partition(
    joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    # PyTorch can restore a random state for the CPU and CUDA only.
    for node in filter(is_random, joint.graph.nodes):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if not partitioners.has_recomputable_ops(joint):
        _recompute_activations(joint.graph)
    placeholders = joint.graph.find_nodes(op="placeholder")
    weights = {placeholders[i].name for i in options.get("static_lifetime_input_indices") or ()}
    forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    _keep_recomputation(backward, weights)
    return forward, backward


def save_old_values(forward: fx.Graph, returned: int, written: Sequence[int]) -> None:
    """Saves copies of changed inputs, which AOTAutograd overwrites before the backward pass."""
    inputs, end = forward.find_nodes(op="placeholder"), forward.output_node()
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    changed = {inputs[position] for position in written}
    with forward.inserting_before(end):
        for position, saved in enumerate(outputs[returned:], returned):
            if saved in changed:
                outputs[position] = forward.call_function(_aten.clone.default, (saved,))
                outputs[position].meta["val"] = saved.meta["val"]
    end.args = (tuple(outputs),)


def _recompute_activations(joint: fx.Graph) -> None:
    """Marks the elementwise steps between two matrix products to be recomputed, not saved.

    The backward pass reads the first product anyway, and can cheaply derive from it the inner
    values of an activation function, and the result of a gated one such as SwiGLU.
    """
    backward: set[fx.Node] = set()
    for node in joint.nodes:
        if "tangents" in node.name or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
        elif node.target in _PLAIN_PRODUCTS:
            steps, products = _activation(node.args[-2])
            _recompute(_inner(steps) if len(products) == 1 else steps)
        elif node.target is _aten.abs.default:
            # In float8, an activation is measured and then cast. The cast is the cheapest to save.
            steps, products = _activation(node.args[0])
            if any(each.target is _aten._scaled_mm.default for each in products):
                _recompute(_inner(steps))


def _inner(steps: list[fx.Node]) -> list[fx.Node]:
    return list(itertools.dropwhile(_is_reshape_or_cast, steps))[1:]


def _recompute(steps: list[fx.Node]) -> None:
    if not all(map(_is_reshape_or_cast, steps)):
        for step in steps:
            step.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)


def _activation(result: fx.Node) -> tuple[list[fx.Node], set[fx.Node]]:
    """The elementwise steps to `result`, last first, and the products that they start from.

    Both are empty if it depends on anything else.
    """
    steps, products, waiting = set(), set(), [result]
    while waiting:
        node = waiting.pop()
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if node.target in _PRODUCTS:
            products.add(node)
        elif is_random(node) or not (is_pointwise or _is_reshape_or_cast(node)):
            return [], set()
        elif node not in steps:
            steps.add(node)
            waiting += [n for n in node.all_input_nodes if torch.is_tensor(n.meta.get("val"))]
    return sorted(steps, reverse=True), products


def _is_reshape_or_cast(node: fx.Node) -> bool:
    return node.target in (_aten.view.default, _aten._unsafe_view.default, _aten._to_copy.default)


def _keep_recomputation(backward: fx.GraphModule, weights: set[str]) -> None:
    """Adds barriers, or XLA would merge each recomputation with its original in the same graph."""
    graph = backward.graph
    for saved in graph.find_nodes(op="placeholder"):
        value = saved.meta.get("val")
        is_activation = isinstance(value, torch.Tensor) and value.device.type == "xla"
        is_recomputed = any(map(partitioners.must_recompute, saved.users))
        if is_activation and is_recomputed and saved.name not in weights:
            with graph.inserting_before(min(saved.users)):
                copy = graph.call_function(behind_barrier, (saved,))
            copy.meta["val"] = value
            saved.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
    backward.recompile()
