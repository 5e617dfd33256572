"""The one way in which a Python attribute is patched."""

import inspect
from collections.abc import Callable
from typing import Any

from torch_xla_triton.patching import leave_uncompiled

Function = Callable[..., Any]

_FOR_TORCHSCRIPT = "__prepare_scriptable__"


def wrap(owner: Any, name: str, wrapper: Function, *extra: Any) -> None:
    """Replaces `owner.name` with `wrapper(owner.name, *extra)`."""
    original = getattr(owner, name)
    patch = leave_uncompiled(wrapper(original, *extra))
    if inspect.isfunction(original) and inspect.isfunction(patch):
        # TorchScript compiles a function's source. `import torch.distributed.optim` scripts Adam's.
        vars(patch)[_FOR_TORCHSCRIPT] = vars(original).get(_FOR_TORCHSCRIPT, lambda: original)
    setattr(owner, name, patch)
