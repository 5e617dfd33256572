"""XLA and CUDA behind one interface, so that both run the same benchmark code.

Both keep PyTorch's default settings: float32 products are exact, and convolutions may use TF32.
"""

import gc
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def check(what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise AssertionError(f"{what} is wrong: its relative error is {error:.2e}")


class Cuda:
    name = "cuda"

    def end_step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()

    def finish(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def forget_peak(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def device_seconds(self, work: Callable[[], Any], runs: int) -> float:
        """The median time until `work` is done, after two runs to warm up."""
        return statistics.median(
            [seconds(lambda: (work(), self.finish())) for _ in range(runs + 2)][2:]
        )


class Xla:
    name = "xla"

    def __init__(self, cache: Path | None = None) -> None:
        import torch_xla

        import torch_xla_triton

        # Never the user's own cache.
        os.environ["TORCH_XLA_TRITON_CACHE"] = "on" if cache else "off"
        torch_xla_triton.init(cache_dir=cache)
        self._xla = torch_xla

    def end_step(self) -> None:
        self._xla.sync()

    def release_memory(self) -> None:
        """XLA's allocator keeps what it has taken."""

    def finish(self) -> None:
        self._xla.sync()
        self._xla.core.xla_model.wait_device_ops()

    def peak_bytes(self) -> int:
        return self._xla.core.xla_model.get_memory_info()["peak_bytes_used"]

    def device_seconds(self, work: Callable[[], Any], runs: int) -> float:
        """The median time from a sync until `work` is done, after two runs. Tracing is left out."""
        times = []
        for _ in range(runs + 2):
            results = work()
            times.append(seconds(self.finish))
            del results
        return statistics.median(times[2:])


Device = Cuda | Xla


def open_device(name: str, cache: Path | None = None) -> Device:
    return Xla(cache) if name == "xla" else Cuda()
