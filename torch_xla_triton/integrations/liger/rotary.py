"""Lets `torch.compile` trace Liger's rotary embedding."""

import functools
from typing import Any

import torch
import wrapt

from torch_xla_triton.patching import at_init, leave_uncompiled


@at_init()
def trace_rotary_embedding() -> None:
    """Liger 0.8 hides its choice of a kernel from Dynamo, which cuts every layer in two there. The
    launch between the halves has true sizes, so each length would compile the whole model again.
    """
    wrapt.register_post_import_hook(_choose_triton, "liger_kernel.transformers.rope")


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
