"""Keeps views working inside `torch.library.custom_op` and `triton_op`.

PyTorch calls an operator's body with functionalization off. XLA tensors then lose writes through
views, and crash in `data_ptr()`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.utils import has_tensor_arg
from torch.utils._pytree import tree_map_only

from torch_xla_triton.tensors import storage


def _add_xla_body(operator: CustomOpDef) -> None:
    bodies = operator._backend_fns
    if None not in bodies or "xla" in bodies or not has_tensor_arg(operator._opoverload._schema):
        return

    def body(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, storage.wrap, (args, kwargs))
        with storage.functionalization_enabled():
            results = bodies[None](*args, **kwargs)
        return tree_map_only(torch.Tensor, storage.unwrap, results)

    operator.register_kernel("xla", body)


def adapt_existing_operators() -> None:
    for operator in list(OPDEFS.values()):
        _add_xla_body(operator)


def adapt_new_operators(register_kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(register_kernel)
    def wrapper(self: CustomOpDef, device_types: Any, fn: Any = None, /) -> Any:
        def register(body: Callable[..., Any]) -> Any:
            registered = register_kernel(self, device_types, body)
            _add_xla_body(self)
            return registered

        return register if fn is None else register(fn)

    return wrapper
