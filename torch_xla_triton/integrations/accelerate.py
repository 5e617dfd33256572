"""Repairs of accelerate's code for XLA, which was written for TPUs."""

import functools
from typing import Any

import wrapt

from torch_xla_triton.device.ranks import group
from torch_xla_triton.patching import Function, patch


@patch("accelerate.accelerator:Accelerator", "_get_named_parameters")
def also_without_prefix(named_parameters: Function) -> Function:
    """On XLA, accelerate 1.15 looks a prepared model's parameters up by their old names. Compiling
    has given the names a prefix, so it would raise a KeyError.
    """

    @functools.wraps(named_parameters)
    def wrapper(accelerator: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = named_parameters(accelerator, *args, **kwargs)
        if accelerator.device.type != "xla":
            return found
        return {name.replace("_orig_mod.", ""): value for name, value in found.items()} | found

    return wrapper


class _AsOnCuda(wrapt.ObjectProxy):
    @property
    def distributed_type(self) -> Any:
        kinds = type(self.__wrapped__.distributed_type)
        return kinds.NO if self.num_processes == 1 else kinds.MULTI_GPU


@patch("accelerate.utils.operations", "PartialState")
def exchange_as_on_cuda(partial_state: Function) -> Function:
    """On XLA, even in one process, `gather_object` would raise, `broadcast_object_list` would
    refuse most objects, and `broadcast` would give CPU tensors, for a list always rank 0's.

    The functions themselves are not patched, as a program may have imported them already.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        state = partial_state(*args, **kwargs)
        if state.distributed_type == "XLA" and (state.num_processes == 1 or group.of_all_ranks()):
            return _AsOnCuda(state)
        return state

    return wrapper
