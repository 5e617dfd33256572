"""Runs the functional forms that compilers give to custom operators that mutate their arguments."""

import functools
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize as forms
from torch.utils._pytree import tree_map_only

from torch_xla_triton.dispatch.custom_ops import xla_tensors
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage


def _on_copies_of_arguments(operator: Any, **kwargs: Any) -> Any:
    for name in forms.get_mutable_args(operator)[0]:
        kwargs[name] = tree_map_only(torch.Tensor, torch.clone, kwargs[name])
    return forms.auto_functionalized_dense(operator, (), **kwargs)


def _on_copies_of_bases(operator: Any, **kwargs: Any) -> Any:
    bases = [base.clone() for base in kwargs.pop("_all_bases")]
    views = forms.read_view_information_from_args(*forms.get_mutable_args(operator), kwargs, bases)
    results = operator(
        **kwargs, **tree_map_only(forms.ViewInfo, lambda view: view.regenerate_view(bases), views)
    )
    return (*results, *bases) if isinstance(results, tuple) else (results, *bases)


def _mutate_copies(body: Function, call: Function) -> Function:
    """PyTorch's functional form would unwrap XLA tensors, whose views then lose their writes."""

    @functools.wraps(call)
    def wrapper(self: Any, operator: Any, /, **kwargs: Any) -> Any:
        tensors = xla_tensors((), kwargs) if isinstance(operator, torch._ops.OpOverload) else []
        if any(map(storage.is_lazy, tensors)):
            return body(operator, **kwargs)
        return call(self, operator, **kwargs)

    return wrapper


patch(forms.AutoFunctionalized, "__call__")(
    functools.partial(_mutate_copies, _on_copies_of_arguments)
)
patch(forms.AutoFunctionalizedV2, "__call__")(
    functools.partial(_mutate_copies, _on_copies_of_bases)
)
