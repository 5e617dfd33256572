"""What rewritten code gets for `torch.accelerator`. See Note [As CUDA]."""

from typing import Any

import torch

from torch_xla_triton.cuda.as_cuda import cuda

_SAME_NAME = """
    is_available device_count synchronize empty_cache current_stream set_stream memory_allocated
    memory_reserved max_memory_allocated max_memory_reserved reset_peak_memory_stats
"""
_SAME_AS = {
    **{name: name for name in _SAME_NAME.split()},
    "current_device_index": "current_device",
    "set_device_index": "set_device",
    "device_index": "device",
}


def __getattr__(name: str) -> Any:
    return getattr(cuda, _SAME_AS[name]) if name in _SAME_AS else getattr(torch.accelerator, name)


def current_accelerator(check_available: bool = False) -> torch.device:
    return torch.device(cuda.resolved("cuda"))
