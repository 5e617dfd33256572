"""`gelu` and its gradient."""

import math
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _tanh_of_cubic(x: torch.Tensor) -> torch.Tensor:
    """It rounds as CUDA's `tanh` does near -1. By the sigmoid, some 16-bit results would differ."""
    size = 1 - 2 / ((2 * _SCALE * (x + _CUBIC * (x * x * x))).abs().exp() + 1)
    return torch.where(x < 0, -size, size)


@as_node
def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + _tanh_of_cubic(x))


@as_node
def _tanh_gelu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    tanh, inner_slope = _tanh_of_cubic(x), _SCALE * (1 + 3 * _CUBIC * (x * x))
    return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh * tanh) * inner_slope)


@as_node
def _erf_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


# By the operator's name and the approximation.
_IN_FLOAT32 = {
    ("gelu", "none"): _erf_gelu,
    ("gelu", "tanh"): _tanh_gelu,
    ("gelu_backward", "tanh"): _tanh_gelu_backward,
}


@override("gelu gelu_backward", Stage.REPAIR, with_name=True, widen=True, layout="pointwise")
def _gelu(name: str, kernel: Function, *tensors: torch.Tensor, approximate: str = "none") -> Any:
    """XLA's `tanh` is off by several places near -1, and `gelu` of a negative input keeps only
    those places. In float64, torch_xla's constants have the digits of a float32.
    """
    ours = _IN_FLOAT32.get((name, approximate))
    if ours is not None and all(x.dtype is torch.float32 for x in tensors):
        return storage.unwrap(ours(*tensors))
    if tensors[-1].dtype is torch.float64:
        return storage.on_wrappers(dispatch.decomposition(name), *tensors, approximate=approximate)
    return kernel(*tensors, approximate=approximate)
