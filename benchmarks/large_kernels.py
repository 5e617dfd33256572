"""Kernels that fill the GPU, launched the plain way.

The time is that of one launch in a long chain. The memory is that of a graph with one launch.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import kernels
from benchmarks.devices import Device, check, open_device

ELEMENTS = 1 << 26
SIZE = 8192
_GRID = (ELEMENTS // 1024,)
_SAMPLE = 1 << 16
_WORK = re.compile(r" (fusion|copy|copy-start|broadcast)\(")


class Case(NamedTuple):
    start: torch.Tensor
    link: Callable[[torch.Tensor], torch.Tensor]
    # A part of the first link's result, and what it should be.
    sample: Callable[[torch.Tensor], torch.Tensor]
    expected: torch.Tensor
    tolerance: float = 1e-6
    links: int = 200


def _tail(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[-_SAMPLE:].cpu().double()


def _random(device: Device, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    tensors = [torch.randn(shape, device=device.name) for shape in shapes]
    device.finish()
    return tensors


def _add(device: Device) -> Case:
    x, y = _random(device, (ELEMENTS,), (ELEMENTS,))

    def link(value: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(value)
        kernels.add[_GRID](value, y, out, ELEMENTS, BLOCK=1024)
        return out

    return Case(x, link, _tail, _tail(x) + _tail(y))


def _softmax(device: Device) -> Case:
    [x] = _random(device, (ELEMENTS // 4096, 4096))

    def link(value: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(value)
        kernels.softmax[(len(value),)](value, out, 4096, num_warps=8)
        return out

    return Case(x, link, lambda out: out[-16:], x[-16:].cpu().double().softmax(-1), 1e-5)


def _matmul(device: Device) -> Case:
    a, b = _random(device, (SIZE, SIZE), (SIZE, SIZE))
    a, b = a.bfloat16(), (b / SIZE**0.5).bfloat16()

    def link(value: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(value)
        kernels.matmul[(8, SIZE // 256, SIZE // 1024)](value, b, out, SIZE, num_warps=8)
        return out

    expected = a[-16:].cpu().double() @ b[:, :64].cpu().double()
    return Case(a, link, lambda out: out[-16:, :64], expected, 1e-2, links=40)


def _in_place(device: Device) -> Case:
    x, y = _random(device, (ELEMENTS,), (ELEMENTS,))

    def link(value: torch.Tensor) -> torch.Tensor:
        kernels.add_in_place[_GRID](value, y, ELEMENTS, BLOCK=1024)
        return value

    return Case(x, link, _tail, _tail(x) + _tail(y))


def _slice(device: Device) -> Case:
    whole, x, y = _random(device, (4 * ELEMENTS,), (ELEMENTS,), (ELEMENTS,))

    def link(value: torch.Tensor) -> torch.Tensor:
        kernels.add[_GRID](x, y, value[ELEMENTS : 2 * ELEMENTS], ELEMENTS, BLOCK=1024)
        return value

    def sample(value: torch.Tensor) -> torch.Tensor:
        return torch.cat([_tail(value[: 2 * ELEMENTS]), _tail(value)])

    return Case(whole, link, sample, torch.cat([_tail(x) + _tail(y), _tail(whole)]))


CASES = {
    "add": _add,
    "softmax": _softmax,
    "matmul": _matmul,
    "in_place": _in_place,
    "slice": _slice,
}


def _inspect_graph(dumps: Path, known: set[Path]) -> dict[str, float]:
    [hlo] = set(dumps.glob("*after_optimizations.txt")) - known
    assignment = hlo.with_name(f"{hlo.stem}-buffer-assignment.txt").read_text()
    sizes = re.findall(r"^allocation \d+: size (\d+)", assignment, re.MULTILINE)
    return {
        "fills_and_copies": len(_WORK.findall(hlo.read_text())),
        "mib": sum(map(int, sizes)) / 2**20,
    }


def _measure(name: str, device: Device, dumps: Path) -> dict[str, float]:
    case = CASES[name](device)
    device.finish()
    known = set(dumps.glob("*after_optimizations.txt"))
    if device.name == "cuda":
        torch.cuda.reset_peak_memory_stats()
    out = case.link(case.start)
    device.finish()
    results = (
        _inspect_graph(dumps, known)
        if device.name == "xla"
        else {"mib": device.peak_bytes() / 2**20}
    )
    check(name, case.sample(out), case.expected, case.tolerance)

    def chain() -> torch.Tensor:
        return functools.reduce(lambda value, _: case.link(value), range(case.links), case.start)

    return results | {"us": device.device_seconds(chain, runs=7) / case.links * 1e6}


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    dumps = scratch / "hlo"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dumps}"
    device = open_device(device_name)
    yield {}
    for name in CASES:
        yield {f"{name}.{key}": value for key, value in _measure(name, device, dumps).items()}
