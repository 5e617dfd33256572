"""Tells a tensor that `empty` has just made, whose contents a kernel need not be given.

XLA fills such a tensor with zeros, and afterwards cannot tell it from one made by `zeros`.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import _C
from torch_xla_triton.hlo import xlac
from torch_xla_triton.tensors import geometry, storage


def tag_result(empty: Callable[..., Any]) -> Callable[..., Any]:
    return _C.make_tagging(empty, torch.Tensor, storage.is_wrapper, xlac.value_id)


def _value_id_of_base(view: torch.Tensor) -> str | None:
    return xlac.value_id(storage.base_of(view)) if geometry.has_known_steps(view) else None


is_fresh = _C.make_is_fresh(storage.was_written, storage.is_base, xlac.value_id, _value_id_of_base)
