"""Operators to which torch_xla 2.9 passes any shape and any setting, unchecked.

Some divide by a size or a stride of zero, which ends the process. Others add a node that XLA
refuses only at the sync, and again at every later one for as long as the result is alive. Here
PyTorch's meta kernel sees their arguments first, and raises what it raises for CUDA tensors.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.tensors import storage

_POOLS = [
    f"{name}{suffix}"
    for rank in (2, 3)
    for name in (
        f"avg_pool{rank}d",
        f"_adaptive_avg_pool{rank}d",
        f"adaptive_max_pool{rank}d",
        f"max_pool{rank}d_with_indices",
    )
    for suffix in ("", "_backward")
]
OPERATORS = [
    *_POOLS,
    *("max_unpool2d", "max_unpool3d", "masked_scatter", "tril", "triu"),
    *("scatter.src", "scatter.value", "scatter_add", "scatter_reduce.two"),
    *("_linalg_slogdet", "logdet", "linalg_inv_ex", "_linalg_eigh", "cholesky", "triangular_solve"),
]

_MAX_SIGNATURES = 4096
_results: dict[Hashable, Any] = {}


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def on_meta(name: str, *args: Any, **kwargs: Any) -> Any:
    """The operator's results, as meta tensors."""
    signature, tensors = _tensors.signature_of((name, args, tuple(kwargs.items())))
    is_traced = storage.is_traced(tensors[0])
    if is_traced or (results := _results.get(signature)) is None:
        args, kwargs = tree_map_only(torch.Tensor, _as_meta, (args, kwargs))
        try:
            results = dispatch.find(name)(*args, **kwargs)
        except AssertionError as error:
            raise RuntimeError(*error.args) from None
        if len(_results) >= _MAX_SIGNATURES:
            _results.clear()
        if not is_traced:
            _results[signature] = results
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
