"""Tells a tensor that `empty` has just made, whose contents a kernel need not be given.

XLA fills such a tensor with zeros, and afterwards cannot tell it from one made by `zeros`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.hlo import xlac
from torch_xla_triton.tensors import geometry, storage

_TAG = "_xla_empty_value"


def tag_result(empty: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(empty)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = empty(*args, **kwargs)
        if (
            not torch.compiler.is_dynamo_compiling()
            and type(result) is torch.Tensor
            and result.is_xla
            and storage.is_wrapper(result)
            and "out" not in kwargs
        ):
            # On the storage, so that views find it, and copies and pickles do not.
            setattr(result.untyped_storage(), _TAG, xlac.value_id(result))
        return result

    return wrapper


def is_fresh(tensor: torch.Tensor) -> bool:
    tag = getattr(tensor.untyped_storage(), _TAG, None)
    if tag is None or storage.was_written(tensor):
        return False
    # torch_xla's own operations replace a value without marking its storage as written.
    if storage.is_base(tensor):
        return tag == xlac.value_id(tensor)
    return geometry.has_known_steps(tensor) and tag == xlac.value_id(storage.base_of(tensor))
