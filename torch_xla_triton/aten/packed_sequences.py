"""Functionalization wraps every result of an operator on XLA tensors, even one on the CPU.

`nn.LSTM` reads the memory of a packed sequence's batch sizes, and a wrapper has none.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage


def pack(kernel: Callable[..., Any], padded: torch.Tensor, *args: Any) -> Any:
    data, batch_sizes = kernel(padded, *args)
    if storage.is_on_xla(padded) and storage.is_wrapper(batch_sizes):
        batch_sizes = torch._from_functional_tensor(batch_sizes)
    return data, batch_sizes
