"""Tile sizes. They are fixed, not autotuned, so that every process builds the same graphs."""

from typing import NamedTuple

import torch
import triton

from torch_xla_triton.ops.attention.masking import varies_by_query

# Every tile size below divides this, so what is padded to it needs no bounds checks.
LARGEST_TILE = 128


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Config(NamedTuple):
    tma: bool
    forward: Tiling
    query_gradient: Tiling
    key_value_gradient: Tiling


# The tables are keyed by head size, and by whether tiles of a mask need shared memory too.
# Most entries let two programs share a multiprocessor: while one computes its softmax, the other
# has the tensor cores.
_HOPPER = {
    (64, False): Config(True, Tiling(64, 128, 4, 2), Tiling(128, 64, 4, 3), Tiling(32, 128, 4, 3)),
    (64, True): Config(True, Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    (128, False): Config(True, Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    (128, True): Config(True, Tiling(64, 64, 4, 2), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
}
# Taller tiles read the keys less often, which repays their longer start once each has this many.
_MANY_KEYS = 4096
_HOPPER_MANY_KEYS = _HOPPER | {
    (128, False): _HOPPER[128, False]._replace(forward=Tiling(128, 64, 4, 2))
}
# These fit the 99 KiB of shared memory that compute capabilities 8.6 and 8.9 allow.
_PORTABLE = {
    (64, False): Config(False, Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(32, 64, 4, 3)),
    (64, True): Config(False, Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
    (128, False): Config(False, Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 3)),
    (128, True): Config(False, Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
}


@torch.compiler.assume_constant_result
def _compute_capability() -> int:
    return triton.runtime.driver.active.get_current_target().arch


def select_config(
    query: torch.Tensor, mask: torch.Tensor | None, keys_per_query: int = 0
) -> Config:
    capability = _compute_capability()
    if capability < 80:
        raise RuntimeError(
            f"flash_attention needs compute capability 8.0 or later, not {capability / 10}"
        )
    # Under torch.compile, descriptors are tested with our own capture of launches only.
    has_descriptors = query.device.type == "xla" or not torch.compiler.is_compiling()
    hopper = _HOPPER_MANY_KEYS if keys_per_query >= _MANY_KEYS else _HOPPER
    table = hopper if capability == 90 and has_descriptors else _PORTABLE
    return table[query.shape[3], varies_by_query(mask)]
