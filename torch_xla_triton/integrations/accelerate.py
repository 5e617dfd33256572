"""Lets accelerate prepare a model that it also compiles."""

import functools
from typing import Any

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
