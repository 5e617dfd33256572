"""What the operations share: becoming an operator that compilers keep whole, and the device."""

import functools
from typing import Any

import torch

from torch_xla_triton import _C
from torch_xla_triton.dispatch import repeats
from torch_xla_triton.launch import device, torch_func
from torch_xla_triton.patching import Function, leave_uncompiled
from torch_xla_triton.runtime import backend

_library = torch.library.Library("torch_xla_triton", "FRAGMENT")


def define(schema: str, body: Function, empty_results: Function) -> Any:
    """`body` runs on XLA and CUDA tensors, and `empty_results` on a compiler's stand-ins.

    Both get every argument by position. `body` gives contiguous tensors, and none is a view of an
    argument. On XLA it gets bare values (see Note [Views]), which `as_node` accepts. A call like an
    earlier one may not reach it at all: see Note [Repeated operators].
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    @leave_uncompiled
    @functools.wraps(body)
    def kernel(*args: Any) -> Any:
        return body(*args)

    for key in ("XLA", "CUDA"):
        _library.impl(name, kernel, key)
    operator = getattr(torch.ops.torch_xla_triton, name).default
    torch.library.register_fake(operator, empty_results, lib=_library)
    repeats.add_own_operator(operator)
    return operator


def defines(name: str) -> bool:
    """`name` is an operator's, with its namespace."""
    return name in _library._op_defs


def set_gradient(operator: Any, save: Function, backward: Function) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


def set_vmap(operator: Any, rule: Function) -> None:
    torch.library.register_vmap(operator, rule, lib=_library)


def also_under_torch_func(operator: Any, save: Function, backward: Function) -> Function:
    """Wraps `operator` for `torch.func`, which refuses a gradient from `set_gradient`."""
    methods = {
        "forward": lambda *args: tuple(operator(*args)),
        "setup_context": save,
        "backward": backward,
    }
    members = {name: staticmethod(method) for name, method in methods.items()}
    function: Any = type(
        operator._opname, (torch.autograd.Function,), {**members, "generate_vmap_rule": True}
    )
    return lambda *args: (function.apply if is_under_torch_func() else operator)(*args)


def needs_gradient(tensor: torch.Tensor) -> bool:
    """Looks inside the wrappers of `vmap`, whose own `requires_grad` is always false."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in torch_func.layers(tensor))


def is_under_torch_func() -> bool:
    """Includes forward-mode differentiation. Neither can use a gradient from `set_gradient`."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def _gpu() -> Any:
    """XLA's GPU, real or imagined. Without `init()`, the operations can only be on CUDA tensors."""
    return device.gpu() if backend.is_started() else _C.list_devices()[torch.cuda.current_device()]


def compute_capability() -> int:
    return _gpu().capability


def multiprocessors() -> int:
    return _gpu().multiprocessors
