"""Splits a joint graph into its two passes, and decides what the backward pass computes again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from torch_xla_triton.xla import xlac


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def hidden(tensor: torch.Tensor) -> torch.Tensor:
    return xlac.behind_barrier([tensor])[0]


def partition(
    joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    # PyTorch can restore a random state for the CPU and CUDA only.
    for node in filter(is_random, joint.graph.nodes):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    placeholders = joint.graph.find_nodes(op="placeholder")
    weights = {placeholders[i].name for i in options.get("static_lifetime_input_indices") or ()}
    forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    _keep_recomputation(backward, weights)
    return forward, backward


def _keep_recomputation(backward: fx.GraphModule, weights: set[str]) -> None:
    """Both passes end up in one program, where XLA would merge a checkpoint's two computations."""
    graph = backward.graph
    for saved in graph.find_nodes(op="placeholder"):
        value = saved.meta.get("val")
        is_activation = isinstance(value, torch.Tensor) and value.device.type == "xla"
        if is_activation and saved.name not in weights and _is_recomputed(list(saved.users)):
            with graph.inserting_before(min(saved.users)):
                copy = graph.call_function(hidden, (saved,))
            copy.meta["val"] = value
            saved.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
    backward.recompile()


def _is_recomputed(nodes: Sequence[fx.Node]) -> bool:
    return any(map(partitioners.must_recompute, nodes))
