"""PyTorch's `flex_attention` refuses XLA tensors, though its unfused form runs on any device.

It would also take their wrappers off, since it mistakes them for those of a compiler's pass.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses import FakeTensorMode

from torch_xla_triton.tensors import storage

Function = Callable[..., Any]

MODULE = importlib.import_module("torch.nn.attention.flex_attention")
OPERATORS = importlib.import_module("torch._higher_order_ops.flex_attention")


def accept_xla(validate: Function) -> Function:
    def wrapper(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "xla":
            validate(query, key, value)

    return wrapper


def trace_on_fakes(trace_gradient: Function) -> Function:
    """PyTorch traces a `score_mod` on fake tensors and one real one, which would wrap the fakes."""

    def wrapper(score_mod: Function, examples: tuple[torch.Tensor, ...], *args: Any) -> Any:
        if not storage.is_lazy(examples[0]):
            return trace_gradient(score_mod, examples, *args)
        with FakeTensorMode(allow_non_fake_inputs=True):
            return trace_gradient(score_mod, examples, *args)

    return wrapper


def keep_wrappers() -> None:
    for name in ("flex_attention", "flex_attention_backward"):
        kernels = getattr(OPERATORS, name).py_kernels
        unfused = kernels[DispatchKey.CompositeExplicitAutograd]
        before = kernels[DispatchKey.Functionalize]
        kernels[DispatchKey.Functionalize] = functools.partial(_run, unfused, before)


def _run(unfused: Function, before: Function, query: torch.Tensor, *args: Any) -> Any:
    return (unfused if storage.is_lazy(query) else before)(query, *args)
