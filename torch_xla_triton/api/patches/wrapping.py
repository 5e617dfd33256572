"""The one way in which a Python attribute is patched."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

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


def wrap_once_imported(module: str, owner: str, name: str, wrapper: Function) -> None:
    """For a library that may never be used. It is looked for whenever a model is put together."""
    is_done = False

    def check(*_: Any) -> None:
        nonlocal is_done
        if not is_done and (found := getattr(sys.modules.get(module), owner, None)):
            is_done = True
            if hasattr(found, name):
                wrap(found, name, wrapper)

    check()
    register_module_module_registration_hook(check)
