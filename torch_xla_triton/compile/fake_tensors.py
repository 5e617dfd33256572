"""Under `torch.compile`, a tensor made on "xla" cannot be combined with one on "xla:0".

PyTorch's fake tensors fill in the current index for other devices, but not for XLA.
"""

import functools
from typing import Any

import torch
import torch_xla

from torch_xla_triton.patching import Function, patch

_ANY_XLA_DEVICE = torch.device("xla")


@patch(torch._subclasses.FakeTensor, "__new__", cause=__doc__)
def with_index(new: Function) -> Function:

    @functools.wraps(new)
    def wrapper(
        cls: type, fake_mode: Any, elem: Any, device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.device(device) == _ANY_XLA_DEVICE:
            device = torch_xla.device()
        return new(cls, fake_mode, elem, device, *args, **kwargs)

    return wrapper
