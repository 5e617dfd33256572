"""Makes `contiguous` and `reshape` copy where CUDA's do.

XLA's never copy, so a kernel that writes to their result would change the original as well.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import geometry, storage

Function = Callable[..., Any]


def _is_partial_view(tensor: Any) -> bool:
    return (
        not torch.compiler.is_dynamo_compiling()
        and isinstance(tensor, torch.Tensor)
        and (storage.is_lazy(tensor) and not geometry.is_whole(tensor))
    )


def copy_unless_contiguous(contiguous: Function) -> Function:
    @functools.wraps(contiguous)
    def wrapper(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = contiguous(self, *args, **kwargs)
        if (
            result is self
            and _is_partial_view(self)
            and not geometry.is_contiguous_on_cuda(self, *args, **kwargs)
        ):
            return self.clone()
        return result

    return wrapper


def answer_as_on_cuda(is_contiguous: Function) -> Function:
    @functools.wraps(is_contiguous)
    def wrapper(self: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        answer = is_contiguous(self, *args, **kwargs)
        return (
            geometry.is_contiguous_on_cuda(self, *args, **kwargs)
            if _is_partial_view(self) and answer
            else answer
        )

    return wrapper


def copy_unless_viewable(reshape: Function) -> Function:
    @functools.wraps(reshape)
    def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = reshape(*args, **kwargs)
        if _is_partial_view(result):
            try:
                geometry.as_on_cuda(result)
            except geometry.NotAViewOnCuda:
                return result.clone()
        return result

    return wrapper
