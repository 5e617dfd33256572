"""Attention under SPMD, where each device takes its own batch rows and heads.

XLA cannot see into a kernel, and would gather its operands. Nor does it say how a tensor will be
sharded until it has compiled the graph. So the first time that a query is not annotated, its graph
is run on the side, and the sharding that it comes out with is kept.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs

from torch_xla_triton.ops.attention.problem import Gradients, Inputs, Outputs, Settings
from torch_xla_triton.xla import graphs, sharding, xlac

# What each tensor's dimensions are. Those not listed follow the layout of the queries.
_TABLE = ("batch", "heads", None, None)
_DIMENSIONS: dict[str, Sequence[str | None]] = {
    **dict.fromkeys(("mask", "bias"), _TABLE),
    **dict.fromkeys(("query_bits", "log_sums"), _TABLE[:3]),
    "sinks": ("heads",),
    "sequence_ids": ("batch", None),
    "key_bits": (None,),
}

_by_graph: dict[bytes, np.ndarray | None] = {}
# Hashing a graph takes a walk over it, so the layers of one step share the first one's answer.
_latest: dict[Hashable, tuple[int, np.ndarray | None]] = {}


def _device_grid(inputs: Inputs) -> np.ndarray | None:
    query, step = inputs.query, metrics.counter_value("MarkStep")
    key = query.shape, inputs.key.shape
    grid = next((g for g in map(sharding.device_grid, inputs[:3]) if g is not None), None)
    if grid is None and xlac.are_pending([query])[0]:
        when, grid = _latest.get(key, (-1, None))
        if when != step and xlac.may_execute():
            grid = _probe(query.clone())
    _latest[key] = step, grid
    return grid


def _probe(query: torch.Tensor) -> np.ndarray | None:
    graph = graphs.hash_of([query])
    if graph not in _by_graph:
        xlac.compute([query])
        _by_graph[graph] = sharding.device_grid(query)
    return _by_graph[graph]


class _Shards:
    def __init__(self, inputs: Inputs, settings: Settings, grid: np.ndarray) -> None:
        self._layout = ("batch", None, "heads", None) if settings.heads_last else _TABLE
        grid = np.moveaxis(grid, settings.heads_dim, 1)
        batches, heads = grid.shape[:2]
        key_heads = inputs.key.shape[settings.heads_dim]
        if inputs.query.shape[settings.heads_dim] % heads or (key_heads > 1 and key_heads % heads):
            heads = 1
        if inputs.query.shape[0] % batches:
            batches = 1
        self._copies = grid.size // (batches * heads)
        shape = batches, heads, self._copies
        self._mesh = xs.Mesh(grid.ravel(), shape, ("batch", "heads", "copies"))

    def of(self, name: str, whole_shape: Sequence[int], like: torch.Tensor) -> sharding.Sharding:
        axes = zip(_DIMENSIONS.get(name, self._layout), whole_shape, strict=True)
        spec = [axis if size > 1 else None for axis, size in axes]
        return sharding.Sharding(self._mesh, spec, like, name)

    def split(self, tensors: Any) -> Any:
        return type(tensors)(
            *(
                None if tensor is None else self.of(name, tensor.shape, tensor).split(tensor)
                for name, tensor in tensors._asdict().items()
            )
        )

    def join_gradient(self, name: str, whole: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        """A tensor that is broadcast over the batch or the heads has a part on each device."""
        layout = self.of(name, whole.shape, shard)
        if layout.copies == self._copies:
            return layout.join(shard)
        return layout.join_and_sum(shard) / self._copies


def forward(local: Callable[..., Any], inputs: Inputs, settings: Settings) -> Outputs:
    grid = _device_grid(inputs)
    if grid is None:
        return local(inputs, settings)
    shards = _Shards(inputs, settings, grid)
    output, log_sums = local(shards.split(inputs), settings)
    shape = inputs.query.shape
    statistics = shape[0], shape[settings.heads_dim], shape[settings.length_dim]
    return Outputs(
        shards.of("output", shape, output).join(output),
        shards.of("log_sums", statistics, log_sums).join(log_sums),
    )


def backward(
    local: Callable[..., Any],
    inputs: Inputs,
    settings: Settings,
    outputs: Outputs,
    output_grad: torch.Tensor,
) -> Gradients:
    grid = _device_grid(inputs)
    if grid is None:
        return local(inputs, settings, outputs, output_grad)
    shards = _Shards(inputs, settings, grid)
    output_grad = shards.of("output", output_grad.shape, output_grad).split(output_grad)
    grads = Gradients(*local(shards.split(inputs), settings, shards.split(outputs), output_grad))
    return Gradients(
        **{
            name: shards.join_gradient(name, getattr(inputs, name), grad)
            for name, grad in grads._asdict().items()
            if grad is not None
        }
    )
