"""Tile sizes. They are fixed, not autotuned, so that every process builds the same graphs."""

from typing import NamedTuple

import torch
import triton

from torch_xla_triton.ops.attention.masking import varies_by_query

# Every `queries` below divides this, so per-query statistics padded to it need no bounds checks.
QUERY_PADDING = 128


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # A cap for each thread. At 168, three programs of four warps fit.


class Config(NamedTuple):
    tma: bool
    forward: Tiling
    query_gradient: Tiling
    key_value_gradient: Tiling


# Both tables are keyed by head size, and by whether tiles of a mask need shared memory too.
# On Hopper, two or three small programs on a multiprocessor beat one large one: while one computes
# its softmax, another has the tensor cores.
_HOPPER = {
    (64, False): Config(True, Tiling(64, 128, 4, 2), Tiling(64, 64, 4, 3), Tiling(32, 128, 4, 3)),
    (64, True): Config(True, Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    (128, False): Config(
        True, Tiling(64, 128, 4, 1, 168), Tiling(64, 64, 4, 1, 168), Tiling(64, 64, 4, 2)
    ),
    (128, True): Config(True, Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
}
# These fit the 99 KiB of shared memory that compute capabilities 8.6 and 8.9 allow.
_PORTABLE = {
    (64, False): Config(False, Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(32, 64, 4, 3)),
    (64, True): Config(False, Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
    (128, False): Config(False, Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(16, 64, 4, 2)),
    (128, True): Config(False, Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(16, 64, 4, 2)),
}


@torch.compiler.assume_constant_result
def _compute_capability() -> int:
    return triton.runtime.driver.active.get_current_target().arch


def select_config(head_size: int, mask: torch.Tensor | None) -> Config:
    capability = _compute_capability()
    if capability < 80:
        raise RuntimeError(
            f"flash_attention needs compute capability 8.0 or later, not {capability / 10}"
        )
    table = _HOPPER if capability == 90 else _PORTABLE
    return table[head_size, varies_by_query(mask)]
