"""One stock training loop, on XLA and under each way of speeding it up on CUDA."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import gradients
from benchmarks.devices import Device, open_device, seconds
from benchmarks.workloads import SHALLOW, TRAINING, Batch, Workload

WARM_UP_STEPS, TIMED_STEPS, SHALLOW_STEPS = 5, 40, 20
_BATCHES = 8


class Loop:
    def __init__(self, workload: Workload, way: str, device: Device) -> None:
        self.workload, self.device, parts = workload, device, way.split("+")
        if "liger" in parts:
            import liger_kernel.transformers as liger

            kind = workload.model_class.config_class.model_type
            getattr(liger, f"apply_liger_kernel_to_{kind}")()
        self.model = self._forward = workload.build()
        is_compiled = way not in ("eager", "liger", "xla+eager")
        if "xla" in parts and is_compiled and getattr(self.model, "_supports_sdpa", False):
            from torch_xla_triton.ops import use_flash_attention

            use_flash_attention(self.model)
        batches = workload.batches(self.model.config, _BATCHES)
        batches = [{k: v.to(device.name) for k, v in batch.items()} for batch in batches]
        self._feed = itertools.cycle(batches)
        parameters = self.model.to(device.name).parameters()
        self._optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
        if is_compiled:
            mode = "reduce-overhead" if "graphs" in parts else None
            self._forward = torch.compile(self.model, mode=mode)
        self._losses: list[torch.Tensor] = []
        self._evidence: dict[str, Any] = {
            "has_dropout": workload.has_dropout,
            "in_float8": workload.float8,
        }
        if way == "eager":
            self._evidence["nudged_gradients"] = gradients.with_nudged_weights(
                self.model, lambda model: self._loss(model, batches[0])
            )
            device.forget_peak()
        device.finish()

    def _loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        with torch.autocast(self.device.name, torch.bfloat16, enabled=self.workload.autocast):
            return model(**batch).loss

    def _step(self) -> None:
        loss = self._loss(self._forward, next(self._feed))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        # A CUDA graph writes its results to the same memory in every step.
        loss = loss.detach().clone()
        self._losses.append(loss)
        self.device.end_step()

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self._step()
        self.device.finish()

    def keep_first_gradients(self) -> None:
        self._evidence["gradients"] = gradients.of_first_step(self.model, self._optimizer)

    def evidence(self) -> dict[str, Any]:
        """What `correctness` judges."""
        return self._evidence | {"losses": [loss.item() for loss in self._losses]}


def caches_of(name: str, way: str, scratch: Path) -> Path:
    """They are empty, except for the ways that follow "xla" and "compile"."""
    return scratch / f"{name}-{way.removesuffix('+cached').removesuffix('+graphs')}"


def open_with_caches(name: str, way: str, scratch: Path) -> Device:
    cache = caches_of(name, way, scratch)
    os.environ["TRITON_CACHE_DIR"] = str(cache / "kernels")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    return open_device("xla" if way.startswith("xla") else "cuda", cache / "graphs")


def _span(loop: Loop, steps: int) -> tuple[float, float]:
    start = time.time()
    loop.train(steps)
    return start, time.time()


def run(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    name, way = variant.split("/")
    loop = Loop(TRAINING[name], way, open_with_caches(name, way, scratch))
    spans = {"first_step_span": _span(loop, 1)}
    if way.endswith("+cached"):
        yield {}
        yield spans
        return
    loop.keep_first_gradients()
    spans["rest_of_warm_up_span"] = _span(loop, WARM_UP_STEPS - 1)
    loop.device.release_memory()
    yield {}
    loop.train(2)
    step_ms = seconds(lambda: loop.train(TIMED_STEPS)) / TIMED_STEPS * 1e3
    peak_gib = loop.device.peak_bytes() / 2**30
    yield spans | {"step_ms": step_ms, "peak_gib": peak_gib} | loop.evidence()


def run_shallow(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    """Nothing is timed, so it all happens while the others prepare."""
    name, way = variant.split("/")
    loop = Loop(SHALLOW[name], way, open_with_caches(f"shallow-{name}", way, scratch))
    loop.train(1)
    loop.keep_first_gradients()
    loop.train(SHALLOW_STEPS - 1)
    yield {}
    yield loop.evidence()
