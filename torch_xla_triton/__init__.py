"""Triton kernels inside PyTorch/XLA graphs.

Call `init()` before the first XLA tensor; `kernel[grid](...)` then works on XLA tensors.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torch_xla_triton.xla import importing as _importing

if TYPE_CHECKING:
    from torch_xla_triton import ops
    from torch_xla_triton.api.custom_calls import custom_call, register_custom_call_target
    from torch_xla_triton.api.initialization import init
    from torch_xla_triton.api.printing import print_operator, print_patches
    from torch_xla_triton.api.shard_map import shard_map
    from torch_xla_triton.api.triton_call import triton_call
    from torch_xla_triton.integrations.lightning import lightning_strategy
    from torch_xla_triton.integrations.transformers.decoding.generate import decode
    from torch_xla_triton.steps.replay import replay

__all__ = [
    "custom_call",
    "decode",
    "init",
    "lightning_strategy",
    "ops",
    "print_operator",
    "print_patches",
    "register_custom_call_target",
    "replay",
    "shard_map",
    "triton_call",
]

# Names load on first use, because torch_xla imports this package half-way through its own import.
_HOMES = {
    "custom_call": "api.custom_calls",
    "decode": "integrations.transformers.decoding.generate",
    "init": "api.initialization",
    "lightning_strategy": "integrations.lightning",
    "print_operator": "api.printing",
    "print_patches": "api.printing",
    "register_custom_call_target": "api.custom_calls",
    "replay": "steps.replay",
    "shard_map": "api.shard_map",
    "triton_call": "api.triton_call",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


_importing.before_torch_xla()
