"""Under SPMD: from a tensor to each device's own shard of it, and back."""

import contextlib
import contextvars
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch_xla.distributed.spmd as xs

from torch_xla_triton.xla import xlac

Spec = Sequence[Any]

# As XLA prints it: the tiles along each dimension, then the devices as a list or as a pattern.
_TILED = re.compile(r"devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)")
_on_shards = contextvars.ContextVar("on_shards", default=False)


def are_shards() -> bool:
    """Whether the running code has been given shards, not whole tensors."""
    return _on_shards.get()


@contextlib.contextmanager
def working_on_shards() -> Iterator[None]:
    token = _on_shards.set(True)
    try:
        yield
    finally:
        _on_shards.reset(token)


def device_grid(tensor: torch.Tensor) -> np.ndarray | None:
    """The devices by the tile that each holds, or None if `tensor` is not known to be tiled.

    It has a dimension for each of the tensor's, and a last one for devices that hold copies.
    """
    found = _TILED.search(xlac.sharding_of(tensor))
    if found is None:
        return None
    tiles, listed, shape, order = (
        [*map(int, re.findall(r"\d+", text))] for text in found.groups("")
    )
    devices = np.array(
        listed or np.arange(math.prod(shape)).reshape(shape).transpose(order or None)
    )
    return devices.reshape(*tiles[: tensor.dim()], -1)


class Sharding:
    """How one tensor is divided over a mesh."""

    def __init__(self, mesh: xs.Mesh, spec: Spec | None, tensor: torch.Tensor, name: str) -> None:
        if not isinstance(spec, tuple | list) or len(spec) != tensor.dim():
            raise ValueError(
                f"shard_map: {name} has {tensor.dim()} dimensions, but the partition spec {spec}."
            )
        self.mesh, self.spec, self.name = mesh, tuple(spec), name
        groups = [self._axes(item) for item in spec]
        self._counts = [self._size(group) for group in groups]
        self._other_axes = tuple(
            axis for axis in range(len(mesh.mesh_shape)) if all(axis not in g for g in groups)
        )
        self.copies = self._size(self._other_axes)

    def _axes(self, item: Any) -> list[int]:
        axes = () if item is None else item if isinstance(item, tuple) else (item,)
        return [self.mesh.get_axis_name_idx(a) if isinstance(a, str) else a for a in axes]

    def _size(self, axes: Sequence[int]) -> int:
        return math.prod(self.mesh.mesh_shape[axis] for axis in axes)

    def split(self, whole: torch.Tensor) -> torch.Tensor:
        if any(size % count for size, count in zip(whole.shape, self._counts, strict=True)):
            raise ValueError(
                f"shard_map: {self.name}, of shape {tuple(whole.shape)}, does not divide evenly"
                f" by the partition spec {self.spec}."
            )
        own = _new_node(whole)
        return xs.enable_manual_sharding(own, self.spec, mesh=self.mesh).global_tensor

    def join(self, shard: torch.Tensor) -> torch.Tensor:
        return self._join(shard, self.spec, self._counts)

    def join_and_sum(self, shard: torch.Tensor) -> torch.Tensor:
        """For shards that differ where the tensor is replicated."""
        if self.copies == 1:
            return self.join(shard)
        spec, counts = (self._other_axes, *self.spec), [self.copies, *self._counts]
        return self._join(shard[None], spec, counts).sum(0)

    def _join(self, shard: torch.Tensor, spec: Spec, counts: Sequence[int]) -> torch.Tensor:
        shape = torch.Size([size * n for size, n in zip(shard.shape, counts, strict=True)])
        own = _new_node(shard)
        return xs.disable_manual_sharding(own, tuple(spec), shape, mesh=self.mesh).global_tensor


def _new_node(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps torch_xla from annotating, or refusing, the caller's own tensor."""
    return tensor.detach().unsqueeze(0).squeeze(0).clone()
