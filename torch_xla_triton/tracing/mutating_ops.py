"""Runs the functional forms that compilers give to custom operators that mutate their arguments.

PyTorch's own would unwrap XLA tensors and write through `as_strided`, which loses the writes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize as forms
from torch.utils._pytree import tree_map_only

from torch_xla_triton.tensors import storage
from torch_xla_triton.tracing.custom_ops import xla_tensors

Function = Callable[..., Any]


def _on_copies_of_arguments(operator: Any, **kwargs: Any) -> Any:
    for name in forms.get_mutable_args(operator)[0]:
        kwargs[name] = tree_map_only(torch.Tensor, torch.clone, kwargs[name])
    return forms.auto_functionalized_dense(operator, (), **kwargs)


def _on_copies_of_bases(operator: Any, **kwargs: Any) -> Any:
    bases = [base.clone() for base in kwargs.pop("_all_bases")]
    views = forms.read_view_information_from_args(*forms.get_mutable_args(operator), kwargs, bases)
    results = operator(
        **kwargs, **tree_map_only(forms.ViewInfo, functools.partial(_view_of, bases), views)
    )
    return (*results, *bases) if isinstance(results, tuple) else (results, *bases)


def _view_of(bases: list[torch.Tensor], view: Any) -> torch.Tensor:
    if not isinstance(view, forms.AsStridedViewInfo):
        return view.regenerate_view(bases)
    flat = bases[view.base_index].view(-1)
    return flat.narrow(0, view.storage_offset, math.prod(view.size)).view(view.size)


# Each higher-order operator, with what it does on real XLA tensors.
FUNCTIONAL_FORMS = {
    forms.AutoFunctionalized: _on_copies_of_arguments,
    forms.AutoFunctionalizedV2: _on_copies_of_bases,
}


def mutate_copies(call: Function, body: Function) -> Function:
    @functools.wraps(call)
    def wrapper(self: Any, operator: Any, /, **kwargs: Any) -> Any:
        tensors = xla_tensors((), kwargs) if isinstance(operator, torch._ops.OpOverload) else []
        if any(map(storage.is_lazy, tensors)):
            return body(operator, **kwargs)
        if tensors:
            _check_views(operator, kwargs)
        return call(self, operator, **kwargs)

    return wrapper


def _check_views(operator: Any, kwargs: dict[str, Any]) -> None:
    """Of the views that are known only by their strides, `_view_of` can make a plain run."""
    for key, position in kwargs.items():
        name = key.removesuffix("_base_index")
        if name == key or f"{name}_stride" not in kwargs:
            continue
        base = kwargs["_all_bases"][position]
        size, stride = kwargs[f"{name}_size"], kwargs[f"{name}_stride"]
        dimensions = enumerate(zip(size, stride, strict=True))
        if not base.is_contiguous() or any(
            length > 1 and step != math.prod(size[dim + 1 :]) for dim, (length, step) in dimensions
        ):
            raise NotImplementedError(
                f"{operator}: argument '{name[1:]}' is mutated in a compiled graph, and is a"
                " strided view. Pass its base, or define the operator with triton_op."
            )
