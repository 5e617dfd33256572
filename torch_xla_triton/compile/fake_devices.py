"""Under `torch.compile`, a tensor made on "xla" cannot be combined with one on "xla:0".

PyTorch's fake tensors fill in the current index for other devices, but not for XLA.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_xla

_ANY_XLA_DEVICE = torch.device("xla")


def with_index(new: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `FakeTensor.__new__`."""

    @functools.wraps(new)
    def wrapper(
        cls: type, fake_mode: Any, elem: Any, device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.device(device) == _ANY_XLA_DEVICE:
            device = torch_xla.device()
        return new(cls, fake_mode, elem, device, *args, **kwargs)

    return wrapper
