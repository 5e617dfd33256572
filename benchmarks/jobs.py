"""Whole jobs on batches whose lengths change, in a loop that is written for CUDA.

Our side adds `init()` and `torch.compile(model)`, and nothing else. To generate, it adds `init()`.
"""

import contextlib
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import training
from benchmarks.decoding import Writer
from benchmarks.devices import seconds
from benchmarks.workloads import JOBS, Batch, Workload

BATCHES = 200
REQUESTS, TOKENS_PER_REQUEST = 20, 32
# The warm pass takes one in so many batches, in order of length.
_WARM_STRIDE = 4
# For `torch.compile` on CUDA, which can take far longer than the job.
LIMIT_SECONDS = 150


class Job:
    def __init__(self, workload: Workload, device: str, is_compiled: bool) -> None:
        self._workload, self._device = workload, device
        model = workload.build()
        self.batches = workload.batches(model.config, BATCHES)
        self._optimizer = None
        if "labels" in self.batches[0]:
            self._optimizer = torch.optim.AdamW(model.to(device).parameters(), 2e-5, fused=True)
        else:
            model.half().eval().to(device)
        self._model = torch.compile(model) if is_compiled else model

    def step(self, batch: Batch) -> float:
        """Gives the loss, or with no labels how far the batch's embeddings lie apart."""
        batch = {name: tensor.to(self._device) for name, tensor in batch.items()}
        if self._optimizer is None:
            with torch.no_grad():
                return self._model(**batch).pooler_output.cpu().float().std(0).mean().item()
        with torch.autocast(self._device, torch.bfloat16, enabled=self._workload.autocast):
            loss = self._model(**batch).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def evidence(self, losses: list[float]) -> dict[str, Any]:
        return {"job_losses": losses, "has_dropout": self._workload.has_dropout}


class Requests:
    """A job whose steps are calls of `generate`."""

    def __init__(self, workload: Workload, device: str, is_static: bool) -> None:
        self._writer = Writer(workload, device, TOKENS_PER_REQUEST, is_static)
        self.batches = workload.batches(self._writer.model.config, REQUESTS)
        self.step = self._writer.write

    def evidence(self, texts: list[torch.Tensor]) -> dict[str, Any]:
        return {"token_error": max(map(self._writer.error, self.batches, texts), default=0.0)}


class _OutOfTime(BaseException):
    """No Exception, which a compiler would catch."""


@contextlib.contextmanager
def _for_at_most(limit: int) -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(limit)
    with contextlib.suppress(_OutOfTime):
        yield
    signal.alarm(0)


def _large_graphs(cache: Path) -> int:
    """The executables in the cache that are a quarter of the largest one's size, or more."""
    sizes = [entry.stat().st_size for entry in cache.rglob("*.xla")]
    return sum(4 * size >= max(sizes) for size in sizes)


def run(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    name, way = variant.split("/")
    device = training.open_with_caches(f"job-{name}", way, scratch)
    job: Job | Requests
    if name == "requests":
        job = Requests(JOBS[name], device.name, is_static=way == "compile")
    else:
        job = Job(JOBS[name], device.name, is_compiled=way != "eager")
    outputs: list[Any] = []
    start = time.time()
    with _for_at_most(LIMIT_SECONDS) if way == "compile" else contextlib.nullcontext():
        for batch in job.batches:
            outputs.append(job.step(batch))
    device.finish()
    results = {
        "job_span": (start, time.time()),
        "job_batches": len(outputs),
        "peak_gib": device.peak_bytes() / 2**30,
        "large_graphs": _large_graphs(training.caches_of(f"job-{name}", way, scratch)),
    } | job.evidence(outputs)
    yield {}
    if len(outputs) == len(job.batches) and way != "xla+cached":
        ordered = sorted(job.batches, key=lambda batch: batch["input_ids"].shape[1])
        spread = ordered[_WARM_STRIDE // 2 :: _WARM_STRIDE]
        # A loss may be read before its step has ended.
        total = seconds(lambda: ([*map(job.step, spread)], device.finish()))
        results["step_ms"] = total / len(spread) * 1e3
    yield results
