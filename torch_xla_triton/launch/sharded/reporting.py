"""Says once for each kernel and argument that a large tensor is gathered, and why."""

import functools
import logging
import math

import numpy as np

from torch_xla_triton.kernel.footprint.ttir import Unproved
from torch_xla_triton.launch.sharded import splits
from torch_xla_triton.launch.sharded.calls import Split, WholeLaunch
from torch_xla_triton.xla import tiling

LARGE_BYTES = 1 << 20

_logger = logging.getLogger("torch_xla_triton")
_BY_HAND = "call the kernel in torch_xla_triton.shard_map"
_LINE_UP = "shard it evenly along its outermost dimension, with a grid that divides in the same way"


def note_operand(
    launch: WholeLaunch, operand: int, devices: np.ndarray, split: Split | None, refusal: str | None
) -> None:
    """`devices` hold the operand's tiles. `refusal` is why a split that was proved is not made."""
    array, tiles = launch.arrays[operand], devices.shape[:-1]
    count = math.prod(tiles)
    is_in_runs = tiles == tiling.tiles_for_runs(array, count)
    if count == 1 or (split and operand in split.following and split.ranges >= count):
        return
    binary = launch.binary
    kernel, argument = binary.kernel.name if binary else launch.call.name, launch.name_of(operand)
    said = _said(kernel, argument)
    if said:
        return
    said.append(True)
    remedy = f"{_LINE_UP}, or {_BY_HAND}"
    if obstacle := splits.obstacle(launch):
        reason, remedy = f"the kernel {obstacle}", _BY_HAND
    elif is_in_runs:
        reason = refusal or _reason(launch, operand, count)
    else:
        reason = f"its {count} shards are uneven, or are not runs of its memory"
    _logger.warning(
        "Triton kernel '%s': %s (%.1f MiB) is gathered, because %s. To avoid that, %s.",
        *(kernel, argument, array.byte_count / 2**20, reason, remedy),
    )


@functools.lru_cache(maxsize=4096)
def _said(kernel: str, argument: str) -> list[bool]:
    """Empty until the warning has been given."""
    return []


def _reason(launch: WholeLaunch, operand: int, count: int) -> str:
    """Why a kernel whose accesses are known does not keep an operand in its `count` runs."""
    first = None
    for axis in sorted(range(3), key=lambda axis: launch.grid[axis] % count != 0):
        try:
            if operand in splits.prove(launch, axis, count).following:
                return "the kernel's other arguments are sharded in another way"
            return "a range of programs is not proved to read only its own shard"
        except Unproved as obstacle:
            first = first or obstacle
    return f"the kernel {first}"


def note_failure(error: Exception) -> None:
    _logger.warning(
        "Every Triton kernel of this graph gathers its sharded arguments, because XLA could not"
        " work out their shardings: %s",
        error,
    )
