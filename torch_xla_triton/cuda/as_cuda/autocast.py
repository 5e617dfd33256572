"""Shows XLA's autocast state to rewritten code as CUDA's. See Note [As CUDA]."""

import torch

from torch_xla_triton.cuda.as_cuda.device_names import means_xla


def _true_type(device_type: str) -> str:
    return "xla" if device_type == "cuda" and means_xla() else device_type


def is_enabled(device_type: str = "cuda") -> bool:
    return torch.is_autocast_enabled(_true_type(device_type))


def dtype(device_type: str = "cuda") -> torch.dtype:
    return torch.get_autocast_dtype(_true_type(device_type) if is_enabled() else device_type)
