"""Operators of Triton libraries, forward and backward, and PyTorch's RMSNorm for comparison."""

import functools
import importlib
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.devices import Device, check, open_device, seconds

Tensor = torch.Tensor

TOKENS, HIDDEN, MLP, VOCABULARY, EPSILON = 8192, 2048, 8192, 32000, 1e-6
SEQUENCES = (4, 2048, 16, 128)  # Batch, time, heads, width.
_STEPS = 8


class Case(NamedTuple):
    operation: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    make_inputs: Callable[[], list[Tensor]]
    # How many independent calls are timed together.
    links: int


def _liger(name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module("liger_kernel.ops"), f"Liger{name}Function").apply


@functools.cache
def _compiled_loss() -> Callable[..., Tensor]:
    layers = importlib.import_module("liger_kernel.transformers")
    return torch.compile(layers.LigerFusedLinearCrossEntropyLoss())


def _normal(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape) for shape in shapes]


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, (HIDDEN,), weight, EPSILON)


def _loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(x @ weight.t(), target)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    """In chunks, by a triangular solve. Token by token, autograd would keep every state."""
    q, k, v, beta = (x.transpose(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v, beta[..., None]))
    state, outputs = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for query, key, value, rate in zip(*(x.split(64, 2) for x in (q, k, v, beta)), strict=True):
        mixing, errors = (rate * key @ key.mT).tril(-1), rate * (value - key @ state)
        update = torch.linalg.solve_triangular(mixing, errors, upper=False, unitriangular=True)
        outputs.append(query @ state + (query @ key.mT).tril() @ update)
        state = state + key.mT @ update
    return torch.cat(outputs, 2).transpose(1, 2)


def _sequences() -> list[Tensor]:
    q, k, v = _normal(*[SEQUENCES] * 3)
    return [q, F.normalize(k, dim=-1), v, torch.rand(SEQUENCES[:3])]


def _tokens() -> list[Tensor]:
    x, weight = _normal((TOKENS // 2, HIDDEN), (VOCABULARY, HIDDEN))
    return [x, weight / HIDDEN**0.5, torch.randint(VOCABULARY, (len(x),))]


_rows = functools.partial(_normal, (TOKENS, HIDDEN), (HIDDEN,))
CASES = {
    "torch_rms_norm": Case(_rms_norm, _rms_norm, _rows, 10),
    "rms_norm": Case(
        lambda x, weight: _liger("RMSNorm")(x, weight, EPSILON, 0.0, "llama", False),
        _rms_norm,
        _rows,
        10,
    ),
    # It overwrites its inputs with their gradients, so they are copied first.
    "swiglu": Case(
        lambda gate, up: _liger("SiLUMul")(gate * 0.5, up * 0.5),
        lambda gate, up: F.silu(gate * 0.5) * (up * 0.5),
        functools.partial(_normal, (TOKENS // 2, MLP), (TOKENS // 2, MLP)),
        5,
    ),
    "linear_cross_entropy": Case(
        lambda *inputs: _liger("FusedLinearCrossEntropy")(*inputs)[0], _loss, _tokens, 1
    ),
    "compiled_linear_cross_entropy": Case(
        lambda x, weight, target: _compiled_loss()(weight, x, target), _loss, _tokens, 1
    ),
    "delta_rule": Case(
        lambda *inputs: importlib.import_module("fla.ops").chunk_delta_rule(*inputs)[0],
        _delta_rule,
        _sequences,
        4,
    ),
}


def _gradients(function: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
    inputs = tuple(x.detach().requires_grad_(x.is_floating_point()) for x in inputs)
    out = function(*inputs)
    return [
        out.detach(),
        *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], upstream),
    ]


def run(variant: str, scratch: Path) -> Iterator[dict[str, float]]:
    device_name, name = variant.split("/")
    device, case = open_device(device_name), CASES[name]
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in case.make_inputs()]
    shape = case.reference(*(x.to("meta") for x in inputs)).shape
    upstream = torch.randn(shape).bfloat16() if shape else torch.ones(())
    exact = (x.float() if x.is_floating_point() else x for x in (upstream, *inputs))
    expected = [x.cpu() for x in _gradients(case.reference, *(x.to(device_name) for x in exact))]
    batches = [[x.to(device_name) for x in (upstream, *inputs)] for _ in range(case.links)]
    device.finish()

    def work() -> list[list[Tensor]]:
        return [_gradients(case.operation, *batch) for batch in batches]

    for _ in range(3):
        results = work()
        device.finish()
    for actual, reference in zip(results[0], expected, strict=True):
        check(name, actual, reference, 2e-2)
    del results
    yield {}
    yield {
        "device_us": device.device_seconds(work, runs=9) / case.links * 1e6,
        "total_us": step_seconds(device, work) / case.links * 1e6,
        "added_mib": added_bytes(device, work) / case.links / 2**20,
    }


def added_bytes(device: Device, work: Callable[[], Any]) -> int:
    """The peak while `work` runs, over what was allocated before."""
    device.finish()
    torch.cuda.reset_peak_memory_stats(device.name)
    before = torch.cuda.memory_allocated(device.name)
    results = work()
    device.finish()
    del results
    return torch.cuda.max_memory_allocated(device.name) - before


def step_seconds(device: Device, work: Callable[[], Any]) -> float:
    """In a loop, where the host prepares one step while the GPU runs the last."""

    def loop() -> None:
        for _ in range(_STEPS):
            results = work()
            device.end_step()
            del results
        device.finish()

    return statistics.median(seconds(loop) for _ in range(3)) / _STEPS
