"""Kernels that fill the GPU, launched the plain way. Each is a chain of dependent launches."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import kernels
from benchmarks.devices import check, open_device

LINKS = 40
ELEMENTS = 1 << 26
SIZE = 8192
_GRID = (ELEMENTS // 1024,)
_SAMPLE = 1 << 16
_WORK = re.compile(r" (fusion|copy|copy-start|broadcast)\(")

Case = tuple[Callable[[], object], Callable[[], None]]


def _chain(link: Callable[[torch.Tensor], torch.Tensor], value: torch.Tensor) -> torch.Tensor:
    for _ in range(LINKS):
        value = link(value)
    return value


def _tail(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[-_SAMPLE:].cpu().double()


def _add(device: str) -> Case:
    x, y = torch.randn(ELEMENTS, device=device), torch.randn(ELEMENTS, device=device)

    def link(value: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(value)
        kernels.add[_GRID](value, y, out, ELEMENTS, BLOCK=1024)
        return out

    return lambda: _chain(link, x), lambda: check("add", _tail(link(x)), _tail(x) + _tail(y), 1e-6)


def _softmax(device: str) -> Case:
    x = torch.randn(ELEMENTS // 4096, 4096, device=device)

    def link(value: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(value)
        kernels.softmax[(len(value),)](value, out, 4096, num_warps=8)
        return out

    def verify() -> None:
        check("softmax", link(x)[-16:], x[-16:].cpu().double().softmax(-1), 1e-5)

    return lambda: _chain(link, x), verify


def _matmul(device: str) -> Case:
    a = torch.randn(SIZE, SIZE, device=device).bfloat16()
    b = (torch.randn(SIZE, SIZE, device=device) / SIZE**0.5).bfloat16()

    def link(value: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(value)
        kernels.matmul[(8, SIZE // 256, SIZE // 1024)](value, b, out, SIZE, num_warps=8)
        return out

    def verify() -> None:
        check("matmul", link(a)[-16:, :64], a[-16:].cpu().double() @ b[:, :64].cpu().double(), 1e-2)

    return lambda: _chain(link, a), verify


def _in_place(device: str) -> Case:
    x, y = torch.randn(ELEMENTS, device=device), torch.randn(ELEMENTS, device=device)

    def link(value: torch.Tensor) -> torch.Tensor:
        kernels.add_in_place[_GRID](value, y, ELEMENTS, BLOCK=1024)
        return value

    def verify() -> None:
        expected = _tail(x) + _tail(y)
        check("the in-place update", _tail(link(x)), expected, 1e-6)

    return lambda: _chain(link, x), verify


def _slice(device: str) -> Case:
    whole = torch.randn(4 * ELEMENTS, device=device)
    x, y = torch.randn(ELEMENTS, device=device), torch.randn(ELEMENTS, device=device)

    def link(value: torch.Tensor) -> torch.Tensor:
        kernels.add[_GRID](x, y, value[ELEMENTS : 2 * ELEMENTS], ELEMENTS, BLOCK=1024)
        return value

    def verify() -> None:
        expected = torch.cat([_tail(x) + _tail(y), _tail(whole)])
        written = link(whole)
        check(
            "the slice", torch.cat([_tail(written[: 2 * ELEMENTS]), _tail(written)]), expected, 1e-6
        )

    return lambda: _chain(link, whole), verify


CASES = {
    "add": _add,
    "softmax": _softmax,
    "matmul": _matmul,
    "in_place": _in_place,
    "slice": _slice,
}


def _inspect_last_graph(dumps: Path) -> dict[str, float]:
    hlo = max(dumps.glob("*after_optimizations.txt"))
    assignment = hlo.with_name(f"{hlo.stem}-buffer-assignment.txt").read_text()
    sizes = re.findall(r"^allocation \d+: size (\d+)", assignment, re.MULTILINE)
    return {
        "fills_and_copies": len(_WORK.findall(hlo.read_text())),
        "mib": sum(map(int, sizes)) / 2**20,
    }


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    dumps = scratch / "hlo"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dumps}"
    device = open_device(device_name)
    yield {}
    for name, make in CASES.items():
        work, verify = make(device_name)
        device.finish()
        verify()
        device.finish()
        if device_name == "cuda":
            torch.cuda.reset_peak_memory_stats()
        results = {"us": device.device_seconds(work, runs=15) / LINKS * 1e6}
        results |= (
            _inspect_last_graph(dumps)
            if device_name == "xla"
            else {"mib": device.peak_bytes() / 2**20}
        )
        yield {f"{name}.{key}": value for key, value in results.items()}
        del work, verify
