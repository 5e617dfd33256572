"""On XLA, accelerate 1.15 looks each parameter up by its old name once it has prepared a model.

If it has also compiled the model, the names have gained a prefix, and it raises a KeyError.
"""

import functools
from collections.abc import Callable
from typing import Any


def also_without_prefix(named_parameters: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Accelerator._get_named_parameters`."""

    @functools.wraps(named_parameters)
    def wrapper(accelerator: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = named_parameters(accelerator, *args, **kwargs)
        if accelerator.device.type != "xla":
            return found
        return {name.replace("_orig_mod.", ""): value for name, value in found.items()} | found

    return wrapper
