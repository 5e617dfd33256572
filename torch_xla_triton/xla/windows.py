"""XLA's reduction over sliding windows, for a type that PyTorch's pooling does not take."""

import functools
from typing import Any

import torch
from torch_xla.core import xla_builder

from torch_xla_triton.xla import xlac

Sizes = tuple[int, ...]
LOWEST = torch.iinfo(torch.int64).min


@functools.lru_cache(maxsize=1024)
def _maxima(shape: Sizes, window: Sizes, stride: Sizes) -> Any:
    builder = xla_builder.create_builder("window_maxima")
    values = xla_builder.mkparam(builder, 0, xla_builder.mkshape("s64", shape))
    start = xla_builder.Op.scalar(builder, LOWEST, "s64")
    ones = (1,) * (len(shape) - len(window))
    maxima = values.reduce_window(start, xla_builder.Op.max, ones + window, ones + stride)
    return maxima.build("window_maxima")


def maxima(tensor: torch.Tensor, window: Sizes, stride: Sizes) -> torch.Tensor:
    """Of int64, over the last dimensions, with no padding."""
    computation = _maxima(tuple(tensor.shape), window, stride)
    return xlac.apply_computation(computation, ("s64",), [tensor])[0]
