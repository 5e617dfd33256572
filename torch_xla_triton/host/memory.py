"""Checked access to the buffers of one launch."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from torch_xla_triton.host.formats import unsigned


class Region(NamedTuple):
    """Memory that a launch may touch. `size` is in bytes."""

    address: int
    size: int
    writable: bool


class Memory:
    """Gathers and scatters by address. Addresses and values are flat arrays of one length."""

    def __init__(self, regions: Sequence[Region]) -> None:
        # Where regions overlap, a writable one is found first.
        self._regions = sorted(regions, key=lambda region: not region.writable)
        self._bytes: dict[Region, np.ndarray] = {}
        self.changes = 0
        """Counts the writes that may have changed something."""

    def read(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = np.empty(addresses.size, dtype)
        for lanes, elements, indices in self._locate(addresses, dtype, "load", writes=False):
            values[lanes] = elements[indices]
        return values

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for lanes, elements, indices in self._locate(addresses, values.dtype, "store", writes=True):
            elements[indices] = values[lanes]
            self.changes += 1

    def update(
        self,
        addresses: np.ndarray,
        combine: Callable[..., np.ndarray],
        *operands: np.ndarray,
    ) -> np.ndarray:
        """Stores `combine(old, *operands)` one lane after another, and returns each `old`."""
        dtype = operands[0].dtype
        previous = np.empty(addresses.size, dtype)
        for turn in _turns(addresses):
            for lanes, elements, indices in self._locate(
                addresses[turn], dtype, "atomic", writes=True
            ):
                chosen = turn[lanes]
                previous[chosen] = old = elements[indices]
                elements[indices] = combine(old, *(operand[chosen] for operand in operands))
                self.changes += bool((unsigned(elements[indices]) != unsigned(old)).any())
        return previous

    def _locate(
        self, addresses: np.ndarray, dtype: np.dtype, action: str, writes: bool
    ) -> Iterator[tuple[slice | np.ndarray, np.ndarray, np.ndarray]]:
        """For each region touched: which lanes, an array over it, and their indices in that."""
        if not addresses.size:
            return
        width = dtype.itemsize
        if int(np.bitwise_or.reduce(addresses)) % width:
            raise ValueError(f"misaligned {action}: an address is not a multiple of {width}")
        first, end = int(addresses.min()), int(addresses.max()) + width
        region = self._region_at(first, width, action)
        if writes and not region.writable:
            raise ValueError(f"{action} to a buffer that this launch may only read")
        region_end = region.address + region.size
        span = min(end - first, (region_end - first) // width * width)
        start = first - region.address
        elements = self._view(region)[start : start + span].view(dtype)
        indices = ((addresses - np.uint64(first)) // np.uint64(width)).view(np.int64)
        if end <= region_end:
            yield slice(None), elements, indices
            return
        inside = addresses <= np.uint64(region_end - width)
        others = np.flatnonzero(~inside)
        # Listed first, so that nothing is written if any lane is out of bounds.
        rest = list(self._locate(addresses[others], dtype, action, writes))
        yield np.flatnonzero(inside), elements, indices[inside]
        for lanes, other_elements, other_indices in rest:
            yield others[lanes], other_elements, other_indices

    def _region_at(self, address: int, width: int, action: str) -> Region:
        for region in self._regions:
            if region.address <= address <= region.address + region.size - width:
                return region
        message = f"out-of-bounds {action} at {address:#x}"
        if self._regions:
            nearest = min(
                self._regions,
                key=lambda region: max(
                    region.address - address, address - region.address - region.size
                ),
            )
            offset = address - nearest.address
            message += f": byte {offset} of the nearest buffer, which has {nearest.size}"
        raise IndexError(message)

    def _view(self, region: Region) -> np.ndarray:
        if region not in self._bytes:
            interface = {
                "version": 3,
                "typestr": "|u1",
                "shape": (region.size,),
                "data": (region.address, not region.writable),
            }
            self._bytes[region] = np.asarray(SimpleNamespace(__array_interface__=interface))
        return self._bytes[region]


def _turns(addresses: np.ndarray) -> list[np.ndarray]:
    """Splits the lanes into groups, in each of which no address repeats."""
    lanes = np.arange(addresses.size)
    if addresses.size < 2:
        return [lanes]
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    repeats = lanes - np.searchsorted(ordered, ordered)
    by_turn = order[np.argsort(repeats, kind="stable")]
    return np.split(by_turn, np.cumsum(np.bincount(repeats))[:-1])
