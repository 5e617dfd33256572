"""What a launch costs: a chain of dependent launches that do almost nothing."""

import itertools
import resource
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import kernels
from benchmarks.devices import Xla, check, open_device, seconds

LINKS = 1000
# Dynamo is slow to trace launches.
COMPILED_LINKS = 200
ELEMENTS = 256
# More than XLA keeps command buffers for, so that every step's addresses are new.
BUFFERS = 40


def chain(x: torch.Tensor, y: torch.Tensor, links: int = LINKS) -> torch.Tensor:
    for _ in range(links):
        out = torch.empty_like(x)
        kernels.add[(1,)](x, y, out, ELEMENTS, BLOCK=ELEMENTS)
        x = out
    return x


def mixed_chain(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """An operator of XLA's follows each launch, so that none is part of a batch."""
    for _ in range(LINKS):
        x = chain(x, y, 1).abs()
    return x


def steps_with_new_buffers(
    plain: Any, mixed: Any, x: Any, y: Any, new: Iterator[Any]
) -> dict[str, Any]:
    """A new batch enters the first launch, as in training; or every launch reads a new buffer."""
    return {
        "new_batch_us": lambda: plain(next(new), y),
        "all_new_us": lambda: plain(x, next(new)),
        "mixed_us": lambda: mixed(next(new), y),
    }


def _inputs(device: str, count: int) -> list[torch.Tensor]:
    return [torch.randint(1, 100, (ELEMENTS,)).float().to(device) for _ in range(count)]


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    device = open_device(device_name)
    yield {}
    x, y, *others = _inputs(device_name, BUFFERS + 2)
    check("the chain", chain(x, y), x.cpu() + LINKS * y.cpu(), 0)
    per_launch = 1e6 / LINKS

    if device_name == "cuda":
        yield {"eager_us": device.device_seconds(lambda: chain(x, y), runs=30) * per_launch}
        yield {"one_launch_us": device.device_seconds(lambda: chain(x, y, 1), runs=30) * 1e6}
        for name, links in ("graph_us", LINKS), ("short_graph_us", COMPILED_LINKS):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = chain(x, y, links)
            yield {name: device.device_seconds(graph.replay, runs=30) * 1e6 / links}
            check("the CUDA graph", out, x + links * y, 0)
        return

    tracing, held = [], []
    for _ in range(30):
        tracing.append(seconds(lambda: held.append(chain(x, y))))
        device.finish()
        held.clear()
    yield {"trace_us": statistics.median(tracing) * per_launch}
    yield {"same_buffers_us": device.device_seconds(lambda: chain(x, y), runs=30) * per_launch}
    yield {"one_launch_us": device.device_seconds(lambda: chain(x, y, 1), runs=30) * 1e6}
    new = itertools.cycle(others)
    # Results are held, so that the output's address is new too.
    for name, step in steps_with_new_buffers(chain, mixed_chain, x, y, new).items():
        median = device.device_seconds(lambda step=step: held.append(step()), runs=BUFFERS)
        yield {name: median * per_launch}
    for run_chain in (chain, mixed_chain):
        out = run_chain(x, others[7])
        device.finish()
        check("the chain on a new buffer", out, x.cpu() + LINKS * others[7].cpu(), 0)
        del out


def run_compiled(_variant: str, scratch: Path) -> Iterator[dict[str, float]]:
    device = Xla()
    x, y = _inputs("xla", 2)
    compiled = torch.compile(lambda x, y: chain(x, y, COMPILED_LINKS), fullgraph=True)
    check("the compiled chain", compiled(x, y), x.cpu() + COMPILED_LINKS * y.cpu(), 0)
    yield {}
    steps = [seconds(lambda: (compiled(x, y), device.finish())) for _ in range(50)]
    yield {"us": statistics.median(steps) * 1e6 / COMPILED_LINKS}


def run_scaling(links: str, scratch: Path) -> Iterator[dict[str, float]]:
    """One graph of `links` launches, in a process of its own."""
    device = Xla()
    yield {}
    x, y = _inputs("xla", 2)
    check("the warm-up", chain(x, y, 10), x.cpu() + 10 * y.cpu(), 0)
    before = _resident_mib()
    held: list[torch.Tensor] = []
    trace = seconds(lambda: held.append(chain(x, y, int(links))))
    compile_and_run = seconds(device.finish)
    check("the chain", held[0], x.cpu() + int(links) * y.cpu(), 0)
    yield {
        "trace_ms": trace * 1e3,
        "compile_ms": compile_and_run * 1e3,
        "host_mib": _resident_mib() - before,
    }


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
