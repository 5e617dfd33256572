"""Causal attention at the Llama step's size: SDPA on XLA, and each of its back ends on CUDA."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.devices import Device, check, open_device

SHAPE = (2, 16, 4096, 128)
LINKS = 32

Attention = Callable[..., torch.Tensor]


def _forward(attend: Attention, *tensors: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return attend(*tensors[:3], is_causal=True)


def _forward_and_backward(attend: Attention, *tensors: torch.Tensor) -> list[torch.Tensor]:
    *inputs, upstream = tensors
    out = attend(*inputs, is_causal=True)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


def _random(device: Device) -> torch.Tensor:
    tensor = torch.randn(SHAPE, device=device.name).bfloat16()
    device.finish()
    return tensor.requires_grad_()


def _measure(name: str, attend: Attention, device: Device) -> dict[str, float]:
    # Inputs of its own for each link, or XLA would merge the equal calls.
    batches = [[_random(device) for _ in range(4)] for _ in range(LINKS)]
    one_head = [tensor[-1:, -1:].detach().cpu().float().requires_grad_() for tensor in batches[0]]
    expected = _forward_and_backward(_reference, *one_head)
    for actual, reference in zip(_forward_and_backward(attend, *batches[0]), expected, strict=True):
        check(name, actual[-1:, -1:], reference, 1e-2)

    forward = device.device_seconds(lambda: [_forward(attend, *batch) for batch in batches], runs=9)
    both = device.device_seconds(
        lambda: [_forward_and_backward(attend, *batch) for batch in batches], runs=9
    )
    return {f"{name}.forward_us": forward / LINKS * 1e6, f"{name}.both_us": both / LINKS * 1e6}


def _reference(*inputs: torch.Tensor, is_causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*inputs, is_causal=is_causal)


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    device = open_device(device_name)
    yield {}
    if device_name == "xla":
        yield _measure("ours", scaled_dot_product_attention, device)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            yield _measure("triton", scaled_dot_product_attention, device)
        return
    for name, backend in (
        ("cudnn", SDPBackend.CUDNN_ATTENTION),
        ("flash", SDPBackend.FLASH_ATTENTION),
    ):
        with sdpa_kernel(backend):
            yield _measure(name, scaled_dot_product_attention, device)
