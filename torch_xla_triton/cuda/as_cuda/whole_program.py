"""Where PyTorch's own code would turn to CUDA, in a program that is run as CUDA's from end to end.

PyTorch is never rewritten, so these are patches. They do nothing until `start()`.
See Note [As CUDA].
"""

import functools
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.utils import _to_kwargs

from torch_xla_triton.cuda.as_cuda import device_names, importing, numbering
from torch_xla_triton.device import serialization
from torch_xla_triton.patching import Function, patch

# `torch.load` asks in this order, and CUDA's is 20.
_BEFORE_CUDA = 19
# With CUDA tensors any of these would do. "undefined" is PyTorch's name for the default.
_BACKENDS = ("nccl", "gloo", "undefined")


def start() -> None:
    """From here on, every module that is imported sees XLA tensors as CUDA tensors."""
    # transformers and accelerate would otherwise mix their code for TPUs with that for CUDA.
    os.environ["USE_TORCH_XLA"] = "0"
    importing.is_whole_program = True
    numbering.follow_the_program()
    torch.serialization.register_package(_BEFORE_CUDA, lambda _: None, _restore)


def _restore(memory: Any, location: str) -> Any:
    """For a checkpoint that was saved from CUDA."""
    return serialization.note_destination(memory, str(device_names.on_xla(location)))


@patch(distributed_c10d, "init_process_group", aliases=["torch.distributed:init_process_group"])
@patch(distributed_c10d, "_new_process_group_helper")
def with_xla_backend(make_group: Function) -> Function:
    """The groups of "nccl" and "gloo" refuse XLA tensors, and `device_id` has to be CUDA's."""
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not importing.is_whole_program:
            return make_group(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        if any(name in (given.get("backend") or "undefined").lower() for name in _BACKENDS):
            given["backend"] = dist.Backend("xla")
        return make_group(**given | {"device_id": None})

    return wrapper


@patch(torch.nn.DataParallel, "__init__")
def on_one_device(initialize: Function) -> Function:
    """`DataParallel` would move the model to CUDA. It runs on XLA's current device instead."""

    @functools.wraps(initialize)
    def wrapper(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if not importing.is_whole_program:
            return initialize(self, module, *args, **kwargs)
        torch.nn.Module.__init__(self)
        self.module, self.device_ids = module.to("xla"), []
        self.register_forward_pre_hook(_move_inputs, with_kwargs=True)

    return wrapper


def _move_inputs(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, torch.device("xla"), False)
    return (moved_args[0], moved_kwargs[0]) if args or kwargs else None
