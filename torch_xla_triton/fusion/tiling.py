"""How a kernel's programs share its rows and columns."""

from typing import NamedTuple

import triton

from torch_xla_triton.fusion.groups import Space

SETTINGS = dict(per_thread=8, warps=4, threads=1024, stages=1, width=256, single=8)


class Tiling(NamedTuple):
    # The size of a tile.
    rows: int
    columns: int
    # How many tiles a program walks, one below the other.
    steps: int
    warps: int
    stages: int

    def counts(self, space: Space) -> Space:
        """The number of programs along each side."""
        parts = triton.cdiv(space.rows, self.rows * self.steps)
        return Space(space.blocks, parts, triton.cdiv(space.columns, self.columns))


def tiling_for(space: Space, holds_rows: bool, sums: int, multiprocessors: int) -> Tiling:
    S = SETTINGS
    columns = triton.next_power_of_2(space.columns)
    if not holds_rows:
        columns = min(columns, S["width"])
    per_thread = S["per_thread"] if sums else S["single"]
    warps = min(16, max(S["warps"], columns // (32 * per_thread)))
    rows = max(1, 32 * warps * per_thread // columns)
    if not sums:
        return Tiling(rows, columns, 1, warps, 1)
    programs = multiprocessors * max(1, S["threads"] // (32 * warps))
    parts = max(1, programs // (space.blocks * triton.cdiv(space.columns, columns)))
    return Tiling(rows, columns, triton.cdiv(space.rows, rows * parts), warps, S["stages"])
