"""Causal attention at the Llama step's size: SDPA on XLA, and each of its back ends on CUDA."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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


def _on_each(passes: Callable[..., Any], attend: Attention, batches: list[Any]) -> list[Any]:
    return [passes(attend, *batch) for batch in batches]


def _under(backends: list[SDPBackend]) -> Attention:
    def attend(*inputs: torch.Tensor, is_causal: bool) -> torch.Tensor:
        with sdpa_kernel(backends):
            return scaled_dot_product_attention(*inputs, is_causal=is_causal)

    return attend


def run(device_name: str, scratch: Path) -> Iterator[dict[str, float]]:
    device = open_device(device_name)
    flash = _under([SDPBackend.FLASH_ATTENTION])
    if device_name == "xla":
        ways = {"ours": scaled_dot_product_attention, "triton": flash}
    else:
        ways = {"cudnn": _under([SDPBackend.CUDNN_ATTENTION]), "flash": flash}
    # Inputs of its own for each link, or XLA would merge the equal calls.
    batches = [[_random(device) for _ in range(4)] for _ in range(LINKS)]
    one_head = [tensor[-1:, -1:].detach().cpu().float().requires_grad_() for tensor in batches[0]]
    expected = _forward_and_backward(_under([SDPBackend.MATH]), *one_head)
    works = {}
    for name, attend in ways.items():
        for actual, wanted in zip(
            _forward_and_backward(attend, *batches[0]), expected, strict=True
        ):
            check(name, actual[-1:, -1:], wanted, 1e-2)
        for key, passes in ("forward_us", _forward), ("both_us", _forward_and_backward):
            works[f"{name}.{key}"] = functools.partial(_on_each, passes, attend, batches)
    for work in works.values():
        device.device_seconds(work, runs=1)
    device.release_memory()
    yield {}
    yield {key: device.device_seconds(work, runs=9) / LINKS * 1e6 for key, work in works.items()}
