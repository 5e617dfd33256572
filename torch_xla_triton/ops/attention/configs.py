"""Tile sizes. They are fixed, not autotuned, so that every process builds the same graphs."""

from typing import NamedTuple

from torch_xla_triton.ops.library import compute_capability as _compute_capability

# Every tile size below divides this, so what is padded to it needs no bounds checks.
LARGEST_TILE = 128
# Other head sizes are padded to the next of these.
HEAD_SIZES = (64, 128, 256)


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


# The tables are keyed by head size, and by whether tiles of a mask or bias need shared memory too.
# Most entries let two programs share a multiprocessor: while one computes its softmax, the other
# has the tensor cores.
_HOPPER = {
    (64, False): Config(True, Tiling(64, 128, 4, 2), Tiling(128, 64, 4, 3), Tiling(32, 128, 4, 3)),
    (64, True): Config(True, Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    (128, False): Config(True, Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    (128, True): Config(True, Tiling(64, 64, 4, 2), Tiling(128, 64, 8, 2), Tiling(64, 64, 4, 2)),
    (256, False): Config(True, Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2)),
    (256, True): Config(True, Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 8, 2)),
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
    (128, True): Config(False, Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
    (256, False): Config(False, Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 2), Tiling(16, 32, 4, 2)),
    (256, True): Config(False, Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 2), Tiling(16, 32, 4, 2)),
}


def check_device() -> None:
    capability = _compute_capability()
    if capability < 80:
        raise RuntimeError(
            f"flash_attention needs compute capability 8.0 or later, not {capability / 10}"
        )


def select_config(head_size: int, has_tiles: bool, keys_per_query: int) -> Config:
    hopper = _HOPPER_MANY_KEYS if keys_per_query >= _MANY_KEYS else _HOPPER
    return (hopper if _compute_capability() == 90 else _PORTABLE)[head_size, has_tiles]
