"""A training step of a two-layer LSTM, which is a loop on XLA and cuDNN's on CUDA."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.devices import check, open_device, seconds

STEPS, BATCH, WIDTH = 128, 64, 1024
WARM_UP_STEPS, TIMED_STEPS = 5, 40


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    device = open_device(device_name)
    torch.manual_seed(0)
    model = torch.nn.LSTM(WIDTH, WIDTH, num_layers=2)
    inputs, targets = torch.randn(2, STEPS, BATCH, WIDTH)
    # The sequences of a batch do not affect each other, so the CPU can check one.
    output, _ = model(sample := inputs[:, :1].clone().requires_grad_())
    [expected_gradient] = torch.autograd.grad(output, sample, targets[:, :1])
    inputs, targets = inputs.to(device.name), targets.to(device.name)
    optimizer = torch.optim.AdamW(model.to(device.name).parameters(), 1e-4, fused=True)

    def forward(sequences: torch.Tensor) -> torch.Tensor:
        # Autocast gives cuDNN's layers fp16, whichever dtype it is set to.
        with torch.autocast(device.name, torch.float16):
            return model(sequences)[0].float()

    def train(steps: int) -> None:
        for _ in range(steps):
            (forward(inputs) - targets).square().mean(2).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            device.end_step()
        device.finish()

    found = forward(sequences := inputs.clone().requires_grad_())
    [gradient] = torch.autograd.grad(found, sequences, targets)
    device.finish()
    check("the output", found[:, :1], output, 1e-2)
    check("the gradient", gradient[:, :1], expected_gradient, 1e-2)
    train(WARM_UP_STEPS)
    yield {}
    yield {"step_ms": seconds(lambda: train(TIMED_STEPS)) / TIMED_STEPS * 1e3}
