"""`triton.testing.do_bench` for work on XLA tensors."""

import functools
import inspect
import sys
import time
from types import ModuleType
from typing import Any

import torch
import torch_xla
import triton
import triton.language as tl
import triton.testing
from triton.language.extra.cuda import globaltimer

from torch_xla_triton.launch import hooks, streams
from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import xlac

_FUNCTIONS = ("do_bench", "do_bench_cudagraph")
_MIN_RUNS, _MAX_RUNS = 5, 200
_CACHE_WORDS, _BLOCK = 32 << 20, 4096


@at_init()
def _update_imported_copies() -> None:
    """A module may have imported `do_bench` by name before `init()`."""
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    for name in _FUNCTIONS:
        ours = getattr(triton.testing, name)
        for module in modules:
            if module.get(name) is ours.__wrapped__:
                module[name] = ours


@patch(triton.testing, *_FUNCTIONS)
def time_xla_work(do_bench: Function) -> Function:
    """Triton drops each result, and a lazy tensor that nobody holds is never computed. It would
    also count the time of tracing, during which the GPU is idle.
    """

    @functools.wraps(do_bench)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(do_bench).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if not _uses_xla(given["fn"]):
            return do_bench(*args, **kwargs)
        times = _measure(given["fn"], given["rep"], given["grad_to_none"] or ())
        return triton.testing._summarize_statistics(times, given["quantiles"], given["return_mode"])

    return wrapper


def _uses_xla(work: Function) -> bool:
    """torch_xla counts every tensor that it makes."""
    before = xlac.BINDINGS._xla_counter_value("CreateXlaTensor")
    work()
    return xlac.BINDINGS._xla_counter_value("CreateXlaTensor") != before


def _trace_and_submit(work: Function) -> None:
    kept: list[Any] = []
    hooks.collectors.append(kept)
    try:
        kept.append(work())
    finally:
        hooks.collectors.pop()
    torch_xla.sync()


def _measure(work: Function, budget_ms: float, parameters: Any) -> list[float]:
    def run(head_start: float) -> tuple[float, float]:
        for parameter in parameters:
            parameter.grad = None
        return _time_on_gpu(work, head_start) if backend.current().on_gpu else _time_on_host(work)

    streams.synchronize()
    # A loop compiles up to three graphs: see Note [Launch sites].
    host_seconds = min(run(0.0)[1] for _ in range(4))
    times: list[float] = []
    deadline = time.perf_counter() + budget_ms / 1e3
    while len(times) < _MIN_RUNS or (len(times) < _MAX_RUNS and time.perf_counter() < deadline):
        times.append(run(2 * host_seconds + 1e-3)[0])
    return times


def _time_on_host(work: Function) -> tuple[float, float]:
    start = time.perf_counter()
    _trace_and_submit(work)
    xlac.wait_for_device()
    return (time.perf_counter() - start) * 1e3, 0.0


@triton.jit
def _clear_cache_and_wait(filler, stamp, nanoseconds, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    tl.store(filler + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 0)
    if tl.program_id(0) == 0:
        start = globaltimer()
        now = start
        while now - start < tl.load(nanoseconds):
            now = globaltimer()
        tl.store(stamp, now)


@triton.jit
def read_clock(stamp):  # type: ignore[no-untyped-def]
    tl.store(stamp, globaltimer())


def _time_on_gpu(work: Function, head_start: float) -> tuple[float, float]:
    """The work's milliseconds on the GPU, and the seconds that the host took to submit it.

    It runs between two kernels that read the GPU's clock. The first keeps the GPU waiting
    for `head_start` seconds, so that all three are queued by the time that it ends.
    """
    place = torch_xla.device()
    start = torch.empty(1, dtype=torch.int64, device=place)
    filler = torch.empty(_CACHE_WORDS, dtype=torch.int32, device=place)
    nanoseconds = xlac.upload(torch.tensor([head_start * 1e9], device="cpu"), place)
    _clear_cache_and_wait[(_CACHE_WORDS // _BLOCK,)](filler, start, nanoseconds, _BLOCK)
    del filler
    _submit(start)
    began = time.perf_counter()
    _trace_and_submit(work)
    end = torch.empty_like(start)
    read_clock[(1,)](end)
    _submit(end)
    host_seconds = time.perf_counter() - began
    return (end.cpu() - start.cpu()).item() / 1e6, host_seconds


def _submit(tensor: torch.Tensor) -> None:
    xlac.BINDINGS._xla_sync_multi([tensor], devices=[], wait=False, sync_xla_data=True)
