"""The options of DistributedDataParallel that assume CUDA."""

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


@patch(torch.nn.parallel.DistributedDataParallel, "__init__")
def adapt_options(initialize: Function) -> Function:
    """`device_ids` has the GPU's number, which is not XLA's. Two other options cannot work."""

    @functools.wraps(initialize)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        for name, reason in _REFUSED.items():
            if given.get(name) and any(map(storage.is_on_xla, given["module"].parameters())):
                raise NotImplementedError(
                    f"DistributedDataParallel's {name} does not work on XLA, since it {reason}."
                )
        first = next(given["module"].parameters(), None)
        if len(given.get("device_ids") or ()) == 1 and first is not None and first.is_xla:
            given.update(device_ids=[first.device.index], output_device=None)
        initialize(**given)

    return wrapper
