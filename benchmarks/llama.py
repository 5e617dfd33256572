"""The training step of examples/train_llama.py, and the same step in PyTorch on CUDA."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.devices import open_device, seconds
from examples import train_llama

WARM_UP_STEPS, TIMED_STEPS = 4, 36


def run(variant: str, scratch: Path) -> Iterator[dict[str, Any]]:
    """`variant` is eager, liger, compile, xla, or xla-cached, which must follow xla."""
    on_xla = variant.startswith("xla")
    device = open_device("xla" if on_xla else "cuda")
    if on_xla:
        import torch_xla_triton

        os.environ["TRITON_CACHE_DIR"] = str(scratch / "llama-kernels")
        torch_xla_triton.init(cache_dir=scratch / "llama-graphs")
    if variant == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = train_llama.make_model()
    if variant == "compile":
        model.compile()
    batches = train_llama.make_batches(WARM_UP_STEPS + TIMED_STEPS, model.config.vocab_size, 4096)
    losses: list[torch.Tensor] = []

    def train(first: int, last: int) -> None:
        losses.extend(map(step, batches[first:last]))
        device.finish()

    # XLA times its matrix products while it compiles, so it warms up with the GPU to itself.
    if on_xla:
        yield {}
    step = train_llama.make_step(model, device.name)
    warm_up = seconds(lambda: train(0, WARM_UP_STEPS))
    if not on_xla:
        yield {}
    yield {
        "warm_up_s": warm_up,
        "step_ms": seconds(lambda: train(WARM_UP_STEPS, len(batches))) / TIMED_STEPS * 1e3,
        "peak_gib": device.peak_bytes() / 2**30,
        "losses": [loss.item() for loss in losses],
    }
