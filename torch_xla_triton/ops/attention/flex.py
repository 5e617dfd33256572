"""PyTorch's `flex_attention` on XLA tensors, in its unfused form."""

import functools
from typing import Any

import torch
from torch._C import DispatchKey
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._subclasses import FakeTensorMode

from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.tensors import storage


@patch("torch.nn.attention.flex_attention", "_validate_device")
def accept_xla(validate: Function) -> Function:
    """`flex_attention` refuses XLA tensors, though its unfused form runs on any device."""

    def wrapper(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "xla":
            validate(query, key, value)

    return wrapper


@patch("torch._higher_order_ops.flex_attention", "create_fw_bw_graph")
def trace_on_fakes(trace_gradient: Function) -> Function:
    """PyTorch traces a `score_mod` on fake tensors and one real one, which would wrap the fakes."""

    def wrapper(score_mod: Function, examples: tuple[torch.Tensor, ...], *args: Any) -> Any:
        if not storage.is_lazy(examples[0]):
            return trace_gradient(score_mod, examples, *args)
        with FakeTensorMode(allow_non_fake_inputs=True):
            return trace_gradient(score_mod, examples, *args)

    return wrapper


@at_init()
def keep_wrappers() -> None:
    """`flex_attention` would take XLA tensors' wrappers off, as if they were a compiler's."""
    for operator in (flex_attention, flex_attention_backward):
        kernels = operator.py_kernels
        unfused = kernels[DispatchKey.CompositeExplicitAutograd]
        before = kernels[DispatchKey.Functionalize]
        kernels[DispatchKey.Functionalize] = functools.partial(_run, unfused, before)


def _run(unfused: Function, before: Function, query: torch.Tensor, *args: Any) -> Any:
    return (unfused if storage.is_lazy(query) else before)(query, *args)
