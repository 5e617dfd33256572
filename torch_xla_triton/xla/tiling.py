"""Shardings as HLO has them, and arrays that are cut into equal runs of their memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.building import Body

TO_SHARDS, FROM_SHARDS = "SPMDFullToShardShape", "SPMDShardToFullShape"
# Values of OpSharding's type.
_TUPLE, _TILED, _MANUAL = 2, 3, 4
REPLICATED: dict[str, Any] = {"kind": 0}
# Each device has a value of its own, which XLA leaves alone.
MANUAL: dict[str, Any] = {"kind": _MANUAL}


def of_tuple(items: Sequence[Any]) -> dict[str, Any]:
    return {"kind": _TUPLE, "items": items}


def is_manual(sharding: Any) -> bool:
    kinds = sharding.kind, *sharding.subgroup_kinds
    return _MANUAL in kinds or any(map(is_manual, sharding.items))


def is_tiled(sharding: Any) -> bool:
    return sharding.kind == _TILED or any(map(is_tiled, sharding.items))


def devices_of(sharding: Any, rank: int) -> np.ndarray | None:
    """The devices by the tile that each holds, or None if the array is not tiled.

    It has a dimension for each of the array's, and a last one for devices that hold copies.
    """
    if sharding.kind != _TILED or is_manual(sharding):
        return None
    devices = np.array(sharding.devices)
    if shape := tuple(sharding.iota_shape):
        devices = np.arange(math.prod(shape)).reshape(shape).transpose(tuple(sharding.iota_order))
    return devices.reshape(*sharding.tiles[:rank], -1)


def memory_order(array: Array) -> tuple[int, ...]:
    return array.order or tuple(range(len(array.shape)))


def tiles_for_runs(array: Array, count: int) -> tuple[int, ...] | None:
    """The tiles along each dimension that cut its memory into `count` equal runs, if any do."""
    tiles = [1] * len(array.shape)
    for dimension in memory_order(array):
        size = array.shape[dimension]
        if not size or (size % count and count % size):
            return None
        tiles[dimension] = min(size, count)
        count //= tiles[dimension]
    return tuple(tiles) if count == 1 else None


def in_runs(array: Array, devices: np.ndarray) -> tuple[Array, dict[str, Any]]:
    """One run, and the sharding in which row k of `devices` holds run k."""
    tiles, order = tiles_for_runs(array, len(devices)), memory_order(array)
    assert tiles is not None
    grid = devices.reshape(*(tiles[dimension] for dimension in order), -1)
    grid = grid.transpose(*np.argsort(order), len(order))
    has_copies = grid.shape[-1] > 1
    sharding = {
        "kind": _TILED,
        "tiles": grid.shape if has_copies else tiles,
        "devices": grid.ravel().tolist(),
        "ends_in_copies": has_copies,
    }
    shape = tuple(size // count for size, count in zip(array.shape, tiles, strict=True))
    return array._replace(shape=shape), sharding


def annotated(body: Body, value: Any, sharding: Any) -> Any:
    fields = {"custom_call_target": "Sharding", "sharding": sharding}
    return body.add("custom-call", value.shape, value, **fields)


def to_shards(body: Body, whole: Any, shape: Any, sharding: Any) -> Any:
    """Each device's own shard, which has `shape`."""
    whole = annotated(body, whole, sharding)
    return body.add("custom-call", shape, whole, custom_call_target=TO_SHARDS, sharding=MANUAL)


def from_shards(body: Body, shard: Any, shape: Any, sharding: Any) -> Any:
    """The whole, which has `shape`."""
    shard = annotated(body, shard, MANUAL)
    return body.add("custom-call", shape, shard, custom_call_target=FROM_SHARDS, sharding=sharding)
