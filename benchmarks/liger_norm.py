"""RMSNorm, forward and backward. Off CUDA devices, Liger runs its backward in one block."""

from collections.abc import Iterator
from pathlib import Path

import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

from benchmarks.devices import check, open_device

ROWS, COLUMNS, EPSILON, LINKS = 8192, 2048, 1e-6, 10

NORMS = {
    "liger": lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPSILON, 0.0, "llama", False),
    "torch": lambda x, weight: torch.nn.functional.rms_norm(x, (COLUMNS,), weight, EPSILON),
}


def _gradients(
    name: str, x: torch.Tensor, weight: torch.Tensor, upstream: torch.Tensor
) -> list[torch.Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight)]
    out = NORMS[name](*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, upstream)]


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    device = open_device(device_name)
    shapes = (ROWS, COLUMNS), (COLUMNS,), (ROWS, COLUMNS)
    batches = [
        [torch.randn(shape, device=device_name).bfloat16() for shape in shapes]
        for _ in range(LINKS)
    ]
    device.finish()
    expected = _gradients("torch", *(tensor.cpu().float() for tensor in batches[0]))
    for name in NORMS:
        for actual, reference in zip(_gradients(name, *batches[0]), expected, strict=True):
            check(f"{name}'s RMSNorm", actual, reference, 2e-2)
    yield {}
    for name in NORMS:
        median = device.device_seconds(
            lambda name=name: [_gradients(name, *batch) for batch in batches], runs=5
        )
        yield {f"{name}_us": median / LINKS * 1e6}
