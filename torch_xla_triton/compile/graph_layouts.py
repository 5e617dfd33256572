"""Keeps CUDA's strides in compiled graphs, where PyTorch would lose them."""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from torch_xla_triton.patching import Function, patch


@patch(torch._C, "_conv_determine_backend_memory_format")
def convolve_as_cudnn(choose_format: Function) -> Function:
    """A compiler would take a convolution's result on XLA never to be channels last."""

    def wrapper(image: torch.Tensor, weight: torch.Tensor, backend: Any) -> torch.memory_format:
        if image.device.type != "xla" or image.dtype == torch.float64:
            return choose_format(image, weight, backend)
        own = suggest_memory_format(image)
        return suggest_memory_format(weight) if own == torch.contiguous_format else own

    return wrapper
