"""Keeps CUDA's strides in compiled graphs, where PyTorch would lose them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

Function = Callable[..., Any]


def convolve_as_cudnn(choose_format: Function) -> Function:
    """Wraps the function that tells a compiler the memory format of a convolution's results."""

    def wrapper(image: torch.Tensor, weight: torch.Tensor, backend: Any) -> torch.memory_format:
        if image.device.type != "xla" or image.dtype == torch.float64:
            return choose_format(image, weight, backend)
        own = suggest_memory_format(image)
        return suggest_memory_format(weight) if own == torch.contiguous_format else own

    return wrapper
