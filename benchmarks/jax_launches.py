"""The chain of tiny launches, through jax-triton."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax_triton
import numpy as np
import triton
import triton.language as tl

from benchmarks import kernels
from benchmarks.devices import seconds
from benchmarks.tiny_launches import BUFFERS, ELEMENTS, LINKS, steps_with_new_buffers


@triton.jit
def add(x, y, n, out, BLOCK: tl.constexpr):
    """jax-triton passes outputs last."""
    kernels.add(x, y, out, n, BLOCK)


def _chain(x: jax.Array, y: jax.Array, after: Callable[[jax.Array], jax.Array]) -> jax.Array:
    for _ in range(LINKS):
        x = jax_triton.triton_call(x, y, ELEMENTS, kernel=add, out_shape=x, grid=1, BLOCK=ELEMENTS)
        x = after(x)
    return x


chain = jax.jit(lambda x, y: _chain(x, y, lambda value: value))
mixed_chain = jax.jit(lambda x, y: _chain(x, y, abs))


def run(_variant: str, scratch: Path) -> Iterator[dict[str, float]]:
    values = np.random.default_rng(0).integers(1, 100, (BUFFERS + 2, ELEMENTS)).astype(np.float32)
    x, y, *others = map(jax.device_put, values)
    for run_chain in (chain, mixed_chain):
        np.testing.assert_array_equal(run_chain(x, y), values[0] + LINKS * values[1])
    yield {}
    steps = steps_with_new_buffers(chain, mixed_chain, x, y, itertools.cycle(others))
    held = []
    for name, step in {"same_buffers_us": lambda: chain(x, y), **steps}.items():
        keep = held.append if name in steps else id
        times = [seconds(lambda: keep(step().block_until_ready())) for _ in range(BUFFERS)]  # noqa: B023
        yield {name: statistics.median(times[2:]) * 1e6 / LINKS}
