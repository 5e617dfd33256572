"""Compiled `flex_attention` with its backward pass, at the size of attention.py."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.devices import Device, check, open_device

SHAPE = (2, 16, 4096, 128)
WINDOW, DOCUMENT = 1024, 1000
LINKS = 16

Mod = Callable[..., torch.Tensor]


def _causal(b: Any, h: Any, q: Any, k: Any) -> torch.Tensor:
    return q >= k


def _mods(case: str, device: str) -> tuple[Mod | None, Mod]:
    _, heads, length, _ = SHAPE
    documents = (torch.arange(length) // DOCUMENT).int().to(device)
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads).to(device)
    return {
        "causal": (None, _causal),
        "window": (None, lambda b, h, q, k: (q >= k) & (q - k < WINDOW)),
        "documents": (None, lambda b, h, q, k: (q >= k) & (documents[q] == documents[k])),
        "alibi": (lambda score, b, h, q, k: score + slopes[h] * (k - q), _causal),
    }[case]


def _both_passes(attend: Mod, *tensors: torch.Tensor) -> list[torch.Tensor]:
    *inputs, upstream = tensors
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


def _of_first_head(case: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On the CPU, in float32, with the mods as one bias."""
    score_mod, mask_mod = _mods(case, "cpu")
    keys = torch.arange(SHAPE[2])
    positions = 0, 0, keys[:, None], keys
    bias = score_mod(0.0, *positions) if score_mod else 0.0
    bias = torch.where(mask_mod(*positions), bias, -torch.inf)
    one_head = [tensor[:1, :1].detach().cpu().float().requires_grad_() for tensor in tensors]
    return _both_passes(functools.partial(scaled_dot_product_attention, attn_mask=bias), *one_head)


def _random(device: Device) -> torch.Tensor:
    tensor = torch.randn(SHAPE, device=device.name).bfloat16()
    device.finish()
    return tensor.requires_grad_()


def run(variant: str, scratch: Path) -> Iterator[dict[str, float]]:
    device_name, case = variant.split("/")
    device = open_device(device_name)
    score_mod, mask_mod = _mods(case, device.name)
    mask = create_block_mask(mask_mod, None, None, SHAPE[2], SHAPE[2], device.name)
    attend = functools.partial(torch.compile(flex_attention), score_mod=score_mod, block_mask=mask)
    # Inputs of its own for each link, or XLA would merge the equal calls.
    batches = [[_random(device) for _ in range(4)] for _ in range(LINKS)]
    results = _both_passes(attend, *batches[0])
    for actual, wanted in zip(results, _of_first_head(case, batches[0]), strict=True):
        check(case, actual[:1, :1], wanted, 1e-2)

    def work() -> list[Any]:
        return [_both_passes(attend, *batch) for batch in batches]

    device.device_seconds(work, runs=1)
    device.release_memory()
    yield {}
    yield {"us": device.device_seconds(work, runs=9) / LINKS * 1e6}
