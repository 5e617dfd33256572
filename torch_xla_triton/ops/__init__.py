"""Our own operations, each beside the calls of PyTorch's that reach it."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_xla_triton.ops.attention.function import flash_attention

if TYPE_CHECKING:
    from torch_xla_triton.integrations.transformers.attention import use_flash_attention

__all__ = ["flash_attention", "use_flash_attention"]


def __getattr__(name: str) -> Any:
    """`use_flash_attention` is public here, but its module builds on this package."""
    if name != "use_flash_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module("torch_xla_triton.integrations.transformers.attention")
    return home.use_flash_attention
