"""Two options of DistributedDataParallel cannot work on XLA tensors, and are refused by name."""

import functools
import inspect
from typing import Any

import torch

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage

_REFUSED = {
    "mixed_precision": "frees and refills the parameters' memory. Use torch.autocast",
    "delay_all_reduce_named_params": "keeps their gradients on the CPU or on CUDA. Leave it out",
}


@patch(torch.nn.parallel.DistributedDataParallel, "__init__", cause=__doc__)
def refuse_options(initialize: Function) -> Function:
    @functools.wraps(initialize)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        for name, reason in _REFUSED.items():
            if given.get(name) and any(map(storage.is_on_xla, given["module"].parameters())):
                raise NotImplementedError(
                    f"DistributedDataParallel's {name} does not work on XLA, since it {reason}."
                )
        initialize(*args, **kwargs)

    return wrapper
