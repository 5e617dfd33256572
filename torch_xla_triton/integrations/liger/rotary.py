"""Lets `torch.compile` trace Liger's rotary embedding."""

import functools
from typing import Any

import torch

from torch_xla_triton.patching import after_import, at_init, leave_uncompiled


@at_init()
def trace_rotary_embedding() -> None:
    """Liger 0.8 hides its choice of a kernel from Dynamo, which cuts every layer in two there. The
    launch between the halves has true sizes, so each length would compile the whole model again.
    """
    after_import("liger_kernel.transformers.rope", _choose_triton, trace_rotary_embedding.__doc__)


def _choose_triton(module: Any) -> None:
    if (dispatch := getattr(module, "dispatch", None)) is None:
        return  # Earlier versions call the kernel directly.
    from liger_kernel.ops import LigerRopeFunction

    # Without its `__dict__`, whose marks would hide the wrapper from Dynamo too.
    @functools.wraps(dispatch, updated=())
    def wrapper(name: str, query: torch.Tensor, *args: Any, **options: Any) -> Any:
        is_plain = name == "rope" and all(option == "rotary_dim" for option in options)
        if is_plain and torch.compiler.is_dynamo_compiling() and query.device.type == "xla":
            return LigerRopeFunction.apply(query, *args, *options.values())
        return dispatch(name, query, *args, **options)

    module.dispatch = leave_uncompiled(wrapper)
