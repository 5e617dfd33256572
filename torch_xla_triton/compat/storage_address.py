"""Asking an XLA tensor's storage for its address raises, so `save_pretrained` fails.

safetensors and others use that address only to tell which tensors share memory.
"""

import functools
from collections.abc import Callable

import torch

# No mapped address has this bit, so code that reads through the number faults at once.
_UNMAPPED = 1 << 62


def identify(data_ptr: Callable[[torch.UntypedStorage], int]) -> Callable[..., int]:
    @functools.wraps(data_ptr)
    def wrapper(self: torch.UntypedStorage) -> int:
        return _UNMAPPED | self._cdata if self.device.type == "xla" else data_ptr(self)

    return wrapper
