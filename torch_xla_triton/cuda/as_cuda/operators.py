"""Makes the kernels that rewritten code registers for CUDA serve XLA tensors too."""

import functools
import re
import sys
import threading
from types import FrameType
from typing import Any

import torch
from torch._library.utils import has_tensor_arg

from torch_xla_triton import dispatch
from torch_xla_triton.cuda.as_cuda import device_names
from torch_xla_triton.dispatch import custom_ops
from torch_xla_triton.patching import Function, patch

_MOVES_DATA = re.compile(r"copy|clone|_scatter|_like|^new_|^lift|_view")


class _ThreadState(threading.local):
    # How often rewritten code has passed an XLA tensor's `data_ptr()` to a function.
    addresses_passed = 0


this_thread = _ThreadState()


def _caller_is_rewritten() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in (
        "torch",
        "torch_xla_triton",
    ):
        frame = frame.f_back
    return frame is not None and device_names.is_rewritten(frame)


@patch(torch.library.Library, "impl")
def also_for_xla(impl: Function) -> Function:
    """Rewritten code registers its kernels for CUDA only. Every way to do so ends in `impl`."""

    @functools.wraps(impl)
    def wrapper(
        self: Any, op_name: Any, fn: Function, dispatch_key: str = "", **options: Any
    ) -> None:
        impl(self, op_name, fn, dispatch_key, **options)
        key = dispatch_key or self.dispatch_key
        if key not in ("CUDA", "AutogradCUDA") or not _caller_is_rewritten():
            return
        name = custom_ops.qualified_name(self, op_name)
        xla_key = key.replace("CUDA", "XLA")
        if custom_ops.has_python_kernel(name, xla_key) or options.get("with_keyset"):
            return
        if self.ns == "aten" and not (
            key == "CUDA" and _is_replaceable(name.removeprefix("aten::"))
        ):
            return
        if key == "CUDA":
            fn = custom_ops.kernel_for_xla(name, _unless_native(name, fn), self)
        # The package's library owns it, and so removes it along with the one for CUDA.
        custom_ops.set_xla_kernel(name, fn, self, xla_key)

    return wrapper


def _is_replaceable(name: str) -> bool:
    """Whether it computes new values from tensors. The rest keep XLA's kernels.

    In-place operators reach XLA as their plain forms. Copies and views are what launches
    themselves are made of.
    """
    if not torch._C._dispatch_has_kernel(f"aten::{name}") or _MOVES_DATA.search(name):
        return False
    schema = torch._C._dispatch_find_schema_or_throw(*f"aten::{name}.".split(".")[:2]).schema()
    return (
        has_tensor_arg(schema)
        and not any(argument.alias_info for argument in schema.arguments)
        and not dispatch.has_kernel(name, "CompositeImplicitAutograd")
    )


def _unless_native(name: str, kernel: Function) -> Function:
    """If the kernel turns out to call CUDA C++, the operator's kernel for any device runs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        before = this_thread.addresses_passed
        try:
            return kernel(*args, **kwargs)
        except Exception as error:
            # Any error counts once it has passed an address, since a native library that did not
            # load may have a Python stub, which raises its own.
            if this_thread.addresses_passed == before:
                raise
            portable = custom_ops.portable_kernels.get(name)
            if portable is None:
                raise custom_ops.NativeCodeError(
                    f"Operator {name} is backed by CUDA C++, so it cannot take XLA tensors: {error}"
                ) from error
        return portable(*args, **kwargs)

    return run
