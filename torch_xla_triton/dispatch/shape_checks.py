"""The rule `check`, for operators whose kernels in torch_xla 2.9 take any shape and setting.

Some divide by a size or a stride of zero, which ends the process. Others add a node that XLA
refuses only at the sync, and again at every later one for as long as the result is alive. Here
PyTorch's meta kernel sees their arguments first, and raises what it raises for CUDA tensors.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import modes

_MAX_SIGNATURES = 4096
_results: dict[Hashable, Any] = {}


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def on_meta(name: str, *args: Any, **kwargs: Any) -> Any:
    """The operator's results, as meta tensors."""
    signature, tensors = _tensors.signature_of((name, args, tuple(kwargs.items())))
    key = signature, modes.of_operators()
    is_traced = storage.is_traced(tensors[0])
    if is_traced or (results := _results.get(key)) is None:
        args, kwargs = tree_map_only(torch.Tensor, _as_meta, (args, kwargs))
        try:
            results = kernels.find(name)(*args, **kwargs)
        except AssertionError as error:
            raise RuntimeError(*error.args) from None
        if len(_results) >= _MAX_SIGNATURES:
            _results.clear()
        if not is_traced:
            _results[key] = results
    return results


def check(
    name: str, kernel: Callable[..., Any], first: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Empty results need no kernel. Nor does the gradient through one, which is zero."""
    results = on_meta(name, first, *args, **kwargs)
    deciding = [first] if name.endswith("_backward") else tree_leaves(results)
    if any(tensor.numel() for tensor in deciding):
        return kernel(first, *args, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda like: first.new_zeros(like.shape, dtype=like.dtype), results
    )
