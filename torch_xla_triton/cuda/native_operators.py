"""An operator that only CUDA C++ implements would fail on XLA with a complaint about the CPU."""

import functools
from typing import Any, NoReturn

import torch

from torch_xla_triton.dispatch import custom_ops
from torch_xla_triton.patching import Function, patch

_OTHER_KEYS = ("CPU", "XLA", "CompositeImplicitAutograd", *custom_ops.PORTABLE_KEYS)


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise custom_ops.NativeCodeError(
        f"Operator {name} is backed by CUDA C++, so it cannot take XLA tensors."
    )


def _is_native(name: str) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return (
        not name.startswith("aten::")
        and torch._C._dispatch_has_kernel(name)
        and has_kernel("CUDA")
        and not custom_ops.has_python_kernel(name, "CUDA")
        and not any(map(has_kernel, _OTHER_KEYS))
    )


@patch(torch._ops, "_get_packet", cause=__doc__)
def refuse_on_lookup(get_packet: Function) -> Function:
    """`torch.ops` calls `_get_packet` when it first looks an operator up."""

    @functools.wraps(get_packet)
    def wrapper(qualname: str, op_module: str) -> Any:
        packet, overloads = get_packet(qualname, op_module)
        for name in (f"{qualname}.{overload}".rstrip(".") for overload in overloads or ()):
            if _is_native(name):
                custom_ops.set_xla_kernel(name, functools.partial(_refuse, name))
        return packet, overloads

    return wrapper
