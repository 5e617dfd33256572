"""Compiles a kernel's text."""

import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from torch_xla_triton.fusion import operations, tiling
from torch_xla_triton.kernel import sources
from torch_xla_triton.kernel.compiled import Binary, Kernel
from torch_xla_triton.launch import device

ALIGNMENT = 16


class Recipe(NamedTuple):
    """All that a kernel's binary depends on. Equal layers have equal recipes."""

    # What follows the function's name.
    text: str
    # Each one's type, and whether it is a multiple of `ALIGNMENT`.
    parameters: tuple[tuple[str, bool], ...]
    warps: int


def compile_all(recipes: Iterable[Recipe]) -> list[Binary]:
    """Side by side, since Triton compiles without the GIL."""
    _hash_helpers()
    if not threading.main_thread().is_alive():  # Python's pools take no more work by then.
        return list(map(binary_of, recipes))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(binary_of, recipes))


@functools.cache
def _hash_helpers() -> list[str]:
    """Triton's hash of a kernel has the constants of only those helpers that are already hashed.

    It would depend on which kernel comes first, and so would the graph's key in the cache.
    """
    helpers = (each for each in vars(operations).values() if isinstance(each, triton.JITFunction))
    return [helper.cache_key for helper in helpers]


@functools.lru_cache(maxsize=256)
def binary_of(recipe: Recipe) -> Binary:
    name = f"fused_{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    scope = {"tl": tl, "libdevice": libdevice, "operations": operations}
    function = sources.define(f"def {name}{recipe.text}", name, scope)
    types, are_aligned = zip(*recipe.parameters, strict=True)
    signature = dict(zip(function.arg_names, (*types, "constexpr"), strict=True))
    aligned = itertools.compress(itertools.count(), are_aligned)
    hints = {(number,): [["tt.divisibility", ALIGNMENT]] for number in aligned}
    # Each operation rounds, as on CUDA. Fused, `x * scale - peak` could be above zero.
    options = {"num_warps": recipe.warps, "enable_fp_fusion": False}
    gpu = device.gpu()
    # Later tiles are loaded ahead into shared memory, if all resident programs have room there.
    for stages in 3, 2, 1:
        source = ASTSource(function, signature, {"STAGES": stages}, hints)
        kernel = Kernel.of(triton.compile(source, GPUTarget("cuda", gpu.capability, 32), options))
        if kernel.shared_bytes * tiling.RESIDENT_THREADS <= gpu.max_shared_bytes * kernel.threads:
            break
    return kernel.binary(frozenset())
