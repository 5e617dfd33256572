"""The `torch._foreach_*` operators, which update lists of tensors."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.dispatch import Stage, kernels, override
from torch_xla_triton.tensors import storage

_WITH_FACTORS = ("_foreach_addcmul_.Tensor", "_foreach_addcdiv_.Tensor")
_WRITING = [
    name
    for name, schema in kernels.basic_operators()
    if name.startswith("_foreach_") and schema.is_mutable and name not in _WITH_FACTORS
]


@override(" ".join(_WRITING), Stage.ALIASES)
def _count_writes(kernel: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """PyTorch leaves their tensors' versions to each device's kernel, and XLA has none.

    Autograd would not notice that a saved tensor, or the base of a view, has been written.
    """
    kernel(*args, **kwargs)
    written = kwargs.get("out", args[0])
    torch.autograd.graph.increment_version([*filter(storage.is_lazy, written)])


@override(" ".join(_WITH_FACTORS), Stage.ALIASES, with_name=True)
def _list_factors(name: str, kernel: Callable[..., None], *args: Any) -> None:
    """Functionalization tries the call on meta tensors, whose kernel cannot read the factors."""
    *lists, factors = args
    if not (factors.is_cpu and factors.dim() == 1 and any(map(storage.is_lazy, lists[0]))):
        return kernel(*args)
    return kernels.find(name.replace(".Tensor", ".ScalarList"))(*lists, factors.tolist())
