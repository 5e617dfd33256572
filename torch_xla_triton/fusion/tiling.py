"""How a kernel's programs share its rows and columns.

The figures come from timing the kernels of the benchmark's models on an H100.
"""

from typing import NamedTuple

import triton

from torch_xla_triton.fusion.groups import Space

_WARP = 32
_MOST_WARPS = 16
# A kernel with sums starts this many threads on each multiprocessor, and each walks many tiles.
# More would write more partial sums, and would not all have registers at once.
RESIDENT_THREADS = 512


class Tiling(NamedTuple):
    # The size of a tile.
    rows: int
    columns: int
    warps: int
    # How many tiles a program walks, one below the other.
    steps: int = 1

    def counts(self, space: Space) -> Space:
        """The number of programs along each side."""
        parts = triton.cdiv(space.rows, self.rows * self.steps)
        return Space(space.blocks, parts, triton.cdiv(space.columns, self.columns))


def tile_for(space: Space, holds_rows: bool, has_sums: bool, is_turned: bool) -> Tiling:
    width = triton.next_power_of_2(space.columns)
    if holds_rows:
        # Each sum takes as many registers as a tile.
        for_each_thread, least_warps = (8, 1) if has_sums else (16, 2)
        warps = min(max(width // (_WARP * for_each_thread), least_warps), _MOST_WARPS)
        return Tiling(max(1, _WARP * warps * for_each_thread // width), width, warps)
    if is_turned:
        return Tiling(64, 64, 8)
    width = min(width, 64 if space.columns % 128 == 64 else 128)
    return Tiling(2048 // width, width, 4)


def walking(tile: Tiling, space: Space, multiprocessors: int) -> Tiling:
    programs = multiprocessors * RESIDENT_THREADS // (_WARP * tile.warps)
    parts = max(1, programs // (space.blocks * tile.counts(space).columns))
    return tile._replace(steps=triton.cdiv(space.rows, tile.rows * parts))
