"""One stock training loop, on XLA and under each way of speeding it up on CUDA."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.devices import Device, open_device, seconds
from benchmarks.workloads import TRAINING

WARM_UP_STEPS, TIMED_STEPS = 5, 40
_BATCHES = 8


def prepare(name: str, way: str, scratch: Path) -> tuple[Device, Callable[[], torch.Tensor]]:
    """Gives the device, and a function that takes a step and returns its loss."""
    workload, parts = TRAINING[name], way.split("+")
    # Empty caches, except for the ways that follow "xla" and "compile".
    cache = scratch / f"{name}-{way.removesuffix('+cached').removesuffix('+graphs')}"
    os.environ["TRITON_CACHE_DIR"] = str(cache / "kernels")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    device = open_device("xla" if "xla" in parts else "cuda", cache / "graphs")

    if "liger" in parts:
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{workload.model_class.config_class.model_type}")()
    model = workload.build()
    is_compiled = way not in ("eager", "liger", "xla+eager")
    if "xla" in parts and is_compiled and name != "resnet":
        from torch_xla_triton.ops import use_flash_attention

        use_flash_attention(model)
    batches = workload.batches(model.config, _BATCHES)
    feed = itertools.cycle([{k: v.to(device.name) for k, v in batch.items()} for batch in batches])
    optimizer = torch.optim.AdamW(model.to(device.name).parameters(), 1e-4, fused=True)
    if is_compiled:
        model = torch.compile(model, mode="reduce-overhead" if "graphs" in parts else None)

    def step() -> torch.Tensor:
        with torch.autocast(device.name, torch.bfloat16, enabled=workload.autocast):
            loss = model(**next(feed)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # A CUDA graph writes its results to the same memory in every step.
        loss = loss.detach().clone()
        device.end_step()
        return loss

    device.finish()
    return device, step


def run(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    device, step = prepare(*variant.split("/"), scratch)
    losses: list[torch.Tensor] = []

    def train(count: int) -> float:
        return seconds(lambda: (losses.extend(step() for _ in range(count)), device.finish()))

    start = time.time()
    train(1)
    first_step = start, time.time()
    if variant.endswith("+cached"):
        yield {}
        yield {"first_step_span": first_step}
        return
    train(WARM_UP_STEPS - 1)
    warm_up = start, time.time()
    device.release_memory()
    yield {}
    train(2)
    step_ms = train(TIMED_STEPS) / TIMED_STEPS * 1e3
    yield {
        "first_step_span": first_step,
        "warm_up_span": warm_up,
        "step_ms": step_ms,
        "peak_gib": device.peak_bytes() / 2**30,
        "losses": [loss.item() for loss in losses],
    }
