"""Lets as many contestants prepare at once as fit the GPU, and times each with the rest stopped."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Worker = subprocess.Popen[str]
# The start and the end, by `time.time`.
Span = tuple[float, float]

# For the work that a stopped process has left on the GPU.
_DRAIN_SECONDS = 0.3


class Contestant(NamedTuple):
    benchmark: str
    variant: str
    is_peer: bool
    # About the most GPU memory that it takes.
    gib: int = 2
    # The contestant whose caches it starts from.
    after: str | None = None
    # Whether XLA takes those `gib` at once, as it takes its pool by default.
    preallocates: bool = False


def run(
    contestants: Mapping[str, Contestant], start: Callable[[Contestant], Worker], gib: float
) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Gives each one's results, or None if it fails. `start` makes a process group."""
    waiting, pauses = list(contestants), []
    workers: dict[str, Worker] = {}
    try:
        while waiting or workers:
            for name in list(waiting):
                needed = sum(contestants[other].gib for other in (name, *workers))
                has_room = needed <= gib and len(workers) < len(os.sched_getaffinity(0))
                if (has_room or not workers) and contestants[name].after not in (
                    *waiting,
                    *workers,
                ):
                    waiting.remove(name)
                    workers[name] = start(contestants[name])
            outputs = {worker.stdout: name for name, worker in workers.items()}
            name = outputs[select.select(outputs, [], [])[0][0]]
            began = time.time()
            with workers.pop(name) as worker:
                _signal(workers, signal.SIGSTOP)
                print(f"{time.strftime('%X')} timing {name}", file=sys.stderr)
                time.sleep(_DRAIN_SECONDS)
                results = _results(worker)
                _signal({name: worker}, signal.SIGKILL)  # PyTorch takes seconds to exit.
                print(f"{time.strftime('%X')} preparing {' '.join(workers)}", file=sys.stderr)
                _signal(workers, signal.SIGCONT)
                pauses.append((began, time.time()))
            yield name, results and _without_pauses(results, pauses)
    finally:
        _signal(workers, signal.SIGKILL)


def _signal(workers: Mapping[str, Worker], number: int) -> None:
    for worker in workers.values():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, number)


def _results(worker: Worker) -> dict[str, Any] | None:
    assert worker.stdin is not None and worker.stdout is not None
    results: dict[str, Any] = {}
    worker.stdout.readline()
    with contextlib.suppress(BrokenPipeError), worker.stdin:
        worker.stdin.write("go\n")
    for line in worker.stdout:
        if line == "done\n":
            return results
        results |= json.loads(line)
    return None


def _without_pauses(results: dict[str, Any], pauses: list[Span]) -> dict[str, Any]:
    """A figure named `*_span` was taken while preparing. It becomes `*_s`, in seconds."""
    for key in [key for key in results if key.endswith("_span")]:
        start, end = results.pop(key)
        paused = sum(max(0, min(end, until) - max(start, since)) for since, until in pauses)
        results[key.removesuffix("pan")] = end - start - paused
    return results
