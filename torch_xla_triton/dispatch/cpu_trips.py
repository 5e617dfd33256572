"""Counts the operators that run on the CPU.

Note [Trips to the CPU]

A *trip* computes an operator's arguments, waits for them, runs the CPU's kernel and uploads its
results. torch_xla makes one for an operator that has no kernel for XLA, and we make some ourselves.
Each adds to `TritonCpuTrips` and to the counter with the operator's name, as torch_xla's do.
A read, such as `item()` or `cpu()`, is no trip.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels
from torch_xla_triton.patching import Function, at_init, leave_uncompiled, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters, xlac

# Each is given the operator's name, such as "aten::nonzero", before its trip.
listeners: list[Callable[[str], None]] = []
_counted_by_us: set[str] = set()


def count(name: str) -> None:
    """For code that takes an operator such as "linalg_eig" to the CPU by itself."""
    _note(f"aten::{name}", False)


def run(name: str, *args: Any, **kwargs: Any) -> Any:
    """Makes the trip, for a kernel of ours that leaves some calls to the CPU."""
    count(name)
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf) and storage.is_on_xla(leaf)]
    copies = dict(zip(map(id, tensors), torch.ops.aten._to_cpu(tensors), strict=True))
    args, kwargs = tree_map_only(torch.Tensor, lambda t: copies.get(id(t), t), (args, kwargs))
    results = kernels.find(name)(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda result: result.to(tensors[0].device), results)


@leave_uncompiled
def _note(name: str, is_counted: bool) -> None:
    if not is_counted or name in _counted_by_us:  # Our counter hides torch_xla's of that name.
        _counted_by_us.add(name)
        counters.add(name)
    # While a function is traced as one graph, the trip is refused, or is made only that once.
    if xlac.may_execute():
        counters.add("TritonCpuTrips")
        for listener in listeners:
            listener(name)


@at_init()
def _watch() -> None:
    """torch_xla tells nobody when it leaves an operator to the CPU."""
    _tensors.watch_cpu_trips(xlac.BINDINGS.__file__, _note)


@patch(xlac.BINDINGS, "_get_executed_fallback_ops")
def list_all_trips(list_fallbacks: Function) -> Function:
    """`executed_fallback_ops()` lacks the trips that we make, and takes `item()` for one."""

    def wrapper() -> list[str]:
        ours = filter(xlac.BINDINGS._xla_counter_value, list(_counted_by_us))
        return sorted({*list_fallbacks(), *ours} - {"aten::_local_scalar_dense"})

    return wrapper
