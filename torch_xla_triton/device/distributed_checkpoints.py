"""`torch.distributed.checkpoint` of XLA tensors, with or without ranks."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_xla_triton.patching import Function, patch


@patch("torch.distributed.checkpoint.filesystem", "_write_files_from_queue")
def copy_without_cuda(write_files: Function) -> Function:
    """Where PyTorch sees a GPU, it copies tensors on a CUDA stream, and passes over all others."""

    def wrapper(*args: Any, **kwargs: Any) -> None:
        # Only the call that may use a stream names its arguments.
        values = tree_leaves(getattr(kwargs.get("planner"), "state_dict", None))
        if any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in values):
            kwargs["inflight_threshhold"] = 0
        write_files(*args, **kwargs)

    return wrapper
