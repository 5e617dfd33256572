"""Tells a fresh tensor, whose contents a kernel need not be given.

Note [Fresh tensors]

A tensor is fresh if `torch.empty` or a relative made it, and nothing has written it since.

A kernel may write only part of a tensor, so normally the old value is an operand of the custom
call, aliased to the result. For `torch.empty`, that old value is a buffer which XLA first fills
with zeros: a wasted pass over memory. A fresh tensor is therefore only a result.

torch_xla's graph cannot tell `empty` from `zeros`. So our stand-ins for the `empty` functions tag
the new storage with the identity of its lazy value, and a tensor is fresh while it has that value.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import _C
from torch_xla_triton.tensors import geometry, storage
from torch_xla_triton.xla import xlac


def tag_result(empty: Callable[..., Any]) -> Callable[..., Any]:
    return _C.make_tagging(empty, torch.Tensor, storage.is_wrapper, xlac.value_id)


def _value_id_of_base(view: torch.Tensor) -> str | None:
    return xlac.value_id(storage.base_of(view)) if geometry.has_known_steps(view) else None


is_fresh = _C.make_is_fresh(storage.was_written, storage.is_base, xlac.value_id, _value_id_of_base)
