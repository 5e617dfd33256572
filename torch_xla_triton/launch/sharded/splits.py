"""Finds the ways in which a launch is proved to split. See Note [Sharded launches]."""

import contextlib
import functools

from torch_xla_triton.kernel import access
from torch_xla_triton.kernel.footprint import accesses
from torch_xla_triton.kernel.footprint.accesses import Access
from torch_xla_triton.kernel.footprint.sums import Programs
from torch_xla_triton.kernel.footprint.ttir import Unproved
from torch_xla_triton.launch.sharded.calls import Split, WholeLaunch
from torch_xla_triton.xla import tiling

_MAX_REMEMBERED = 1024


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _accesses(launch: WholeLaunch) -> dict[int, list[tuple[int, Access]]]:
    """Those to each buffer, with the byte at which their argument points."""
    kernel = launch.plain_binary().kernel
    if kernel.function is None or not access.runs_its_ttir(kernel.compiled):
        raise Unproved("is not compiled from Triton's own language")
    pointers = launch.pointers(kernel)
    found: dict[int, list[tuple[int, Access]]] = {}
    for each in accesses.find(kernel.compiled.asm["ttir"], launch.grid, launch.scalars(kernel)):
        # A null pointer is the same on every device.
        if address := pointers[each.pointer.argument]:
            found.setdefault(address.buffer, []).append((address.byte_offset, each))
    return found


def obstacle(launch: WholeLaunch) -> Unproved | None:
    """What keeps it from being split in any way, if anything does."""
    try:
        _accesses(launch)
    except Unproved as found:
        return found
    return None


def _follows(launch: WholeLaunch, buffer: int, axis: int, count: int) -> bool:
    array, made = launch.arrays[buffer], _accesses(launch).get(buffer, [])
    if tiling.tiles_for_runs(array, count) is None:
        return False
    text = launch.plain_binary().kernel.compiled.asm["ttir"]
    if launch.breaks_alignment(buffer, count) and accesses.promises_alignment(text):
        return False
    run, length = array.byte_count // count, launch.grid[axis] // count
    for k in range(count):
        ids = [(0, size - 1) for size in launch.grid]
        ids[axis] = k * length, (k + 1) * length - 1
        programs = Programs(ids)
        if not all(
            each.stays_within(programs, k * run - at, (k + 1) * run - at) for at, each in made
        ):
            return False
    return True


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def prove(launch: WholeLaunch, axis: int, count: int) -> Split:
    """Raises `Unproved` if a buffer that is written does not follow."""
    by_buffer = _accesses(launch)
    if launch.grid[axis] % count:
        raise Unproved(f"has the grid {launch.grid}, which does not divide into {count} ranges")
    pointers = launch.pointers(launch.plain_binary().kernel)
    following = set()
    for buffer in sorted({address.buffer for address in pointers if address}):
        if _follows(launch, buffer, axis, count):
            following.add(buffer)
        elif any(each.writes for _, each in by_buffer.get(buffer, [])):
            raise Unproved(
                f"is not proved to write {launch.name_of(buffer)} in {count} equal parts, one for"
                " each range of programs"
            )
    updated = (i for i in range(len(launch.call.operands)) if launch.addressed_as(i) in following)
    return Split(axis, count, frozenset(following.union(updated)))


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def best(launch: WholeLaunch, devices: int) -> Split | None:
    """The split that spares the most data from being gathered, and of those the finest."""
    if obstacle(launch):
        return None
    found = []
    for axis, size in enumerate(launch.grid):
        for count in range(2, min(size, devices) + 1):
            if devices % count == 0:
                with contextlib.suppress(Unproved):
                    found.append(prove(launch, axis, count))

    def merit(split: Split) -> tuple[int, int]:
        return sum(launch.arrays[buffer].byte_count for buffer in split.following), split.ranges

    return max(found, key=merit, default=None)
