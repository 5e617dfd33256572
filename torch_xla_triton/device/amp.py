"""Makes `torch_xla.amp` work on our devices."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def autocast_on_any_device(init: Callable[..., None]) -> Callable[..., None]:
    """2.9's `torch_xla.amp.autocast` knows only TPUs. On GPUs, 2.8's default was float16."""

    @functools.wraps(init)
    def wrapper(
        self: Any,
        device: Any,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        torch.autocast.__init__(
            self, torch.device(device).type, dtype or torch.float16, enabled, cache_enabled
        )

    return wrapper
