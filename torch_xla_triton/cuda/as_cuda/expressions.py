"""The module `__as_cuda__`, which rewritten code calls. See Note [As CUDA].

The rewriter cannot know types, so each function takes any value, and changes only those it is for.
"""

import _ctypes
import ast
import copy
import ctypes
import sys
import types
from typing import Any

import torch

from torch_xla_triton.cuda.as_cuda import accelerator as accelerator
from torch_xla_triton.cuda.as_cuda import autocast as autocast
from torch_xla_triton.cuda.as_cuda import (
    cuda,
    device_names,
    importing,
    operators,
    rewriting,
    tensor_types,
)
from torch_xla_triton.cuda.as_cuda.device_names import is_rewritten_module
from torch_xla_triton.cuda.queries import is_xla
from torch_xla_triton.device import parameters, serialization
from torch_xla_triton.dispatch.custom_ops import NativeCodeError
from torch_xla_triton.patching import leave_uncompiled

_MOVABLE = (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence, super)
# A CPU build has none, and libraries parse it. This is the release that PyPI's torch is built for.
cuda_version = torch.version.cuda or "12.8"


@leave_uncompiled
def is_cuda(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.is_cuda or value.device.type == "xla"
    return value.is_cuda


@leave_uncompiled
def type_of(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "xla":
        return "cuda"
    return value.type


@leave_uncompiled
def attribute(owner: Any, name: str, *default: Any) -> Any:
    if name == "cuda" and isinstance(owner, types.ModuleType):
        return cuda
    if name in ("is_cuda", "type") and hasattr(owner, name):
        return is_cuda(owner) if name == "is_cuda" else type_of(owner)
    return getattr(owner, name, *default)


@leave_uncompiled
def shown(value: Any) -> Any:
    """Names an XLA device "cuda", in a value that is about to become text."""
    if isinstance(value, torch.device) and value.type == "xla":
        return "cuda" if value.index is None else f"cuda:{value.index}"
    return value


def _module_of(callee: Any) -> str | None:
    if isinstance(callee, type):
        return getattr(callee.__init__, "__module__", callee.__module__)  # type: ignore[misc]
    return getattr(callee, "__module__", None)


def _is_pytorchs(callee: Any) -> bool:
    return (_module_of(callee) or "torch").split(".")[0] == "torch"


@leave_uncompiled
def placed(value: Any, callee: Any = None) -> Any:
    """A device that is passed to `callee`, which understands "cuda" only if it is rewritten too."""
    if isinstance(value, str):
        is_gpu = value.startswith("cuda") or value.startswith("xla:")
        is_ours = is_gpu and not device_names.keeps_the_name(_module_of(callee))
    elif isinstance(value, torch.device):
        return device_names.object_on_xla(value) if value.type == "cuda" or value.index else value
    else:
        # To code other than PyTorch's, a number may be anything.
        is_ours = type(value) is int and _is_pytorchs(callee)
    return device_names.on_xla(value) if is_ours else value


@leave_uncompiled
def destination(value: Any, owner: Any) -> Any:
    """The first argument of `owner.to`. The owner is None where it is the result of a call."""
    is_movable = isinstance(owner, _MOVABLE) or (owner is None and importing.is_whole_program)
    if type(value) is int and not is_movable:
        return value
    return placed(value)


@leave_uncompiled
def destination_first(arguments: Any, owner: Any) -> Any:
    """For `owner.to(*arguments)`."""
    if isinstance(arguments, tuple | list) and arguments:
        return (destination(arguments[0], owner), *arguments[1:])
    return arguments


@leave_uncompiled
def placed_keywords(keywords: Any, callee: Any) -> Any:
    if isinstance(keywords, dict) and "device" in keywords:
        keywords = {**keywords, "device": placed(keywords["device"], callee)}
    if isinstance(keywords, dict) and "pin_memory" in keywords:
        keywords = {**keywords, "pin_memory": pinning(keywords["pin_memory"], callee)}
    return keywords


@leave_uncompiled
def pinning(is_asked: Any, callee: Any) -> Any:
    """`pin_memory=`. Pinning would start CUDA, and XLA uploads through a copy of its own anyway."""
    return False if importing.is_whole_program and _is_pytorchs(callee) else is_asked


def _counts_as_pinned(value: Any) -> bool:
    return importing.is_whole_program and isinstance(value, torch.Tensor) and value.is_cpu


@leave_uncompiled
def pin_memory(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value.clone() if _counts_as_pinned(value) else value.pin_memory(*args, **kwargs)


@leave_uncompiled
def is_pinned(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _counts_as_pinned(value) or value.is_pinned(*args, **kwargs)


@leave_uncompiled
def to_type(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`value.type(...)`."""
    is_ours = importing.is_whole_program and len(args) > 0 and isinstance(value, _MOVABLE)
    if is_ours and (kind := tensor_types.named(args[0])) is not None:
        return value.to("xla", kind.dtype)
    return value.type(*args, **kwargs)


def set_default_tensor_type(given: Any) -> None:
    kind = tensor_types.named(given) if importing.is_whole_program else None
    if kind is None:
        torch.set_default_tensor_type(given)
    else:
        torch.set_default_dtype(kind.dtype)
    if importing.is_whole_program:
        torch.set_default_device(None if kind is None else "xla")


def distributed_backend(group: Any = None) -> Any:
    backend = torch.distributed.get_backend(group)
    return "nccl" if importing.is_whole_program and backend == "xla" else backend


@leave_uncompiled
def to_cuda(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`value.cuda(...)`."""
    if importing.is_whole_program and torch.is_storage(value) and serialization.is_loading():
        return serialization.note_destination(getattr(value, "_untyped_storage", value), "xla")
    can_move = isinstance(value, _MOVABLE)
    if not can_move or is_rewritten_module(_module_of(getattr(type(value), "cuda", None))):
        return value.cuda(*args, **kwargs)
    options = dict(kwargs)
    target = device_names.resolved(args[0] if args else options.pop("device", None))
    return value.to(target, **options) if is_xla(target) else value.cuda(*args, **kwargs)


@leave_uncompiled
def record_stream(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """XLA keeps a buffer for as long as any work needs it."""
    is_on_xla = isinstance(value, torch.Tensor) and value.device.type == "xla"
    return None if is_on_xla else value.record_stream(*args, **kwargs)


@leave_uncompiled
def set_data(owner: Any, value: Any) -> None:
    """`owner.data = value`, with which libraries move a parameter to the GPU."""
    are_tensors = isinstance(owner, torch.Tensor) and isinstance(value, torch.Tensor)
    if are_tensors and (owner.device.type == "xla") != (value.device.type == "xla"):
        parameters.assign_data(owner, value)
    else:
        owner.data = value


def device(*args: Any, **kwargs: Any) -> torch.device:
    """`torch.device(...)`."""
    if len(args) == 1 and not kwargs:
        return torch.device(placed(args[0]))
    named = torch.device(*args, **kwargs)
    return placed(named) if "device" in kwargs else torch.device(placed(str(named)))


def generator(device: Any = "cpu") -> torch.Generator:
    """XLA has no generators of its own, and draws from the CPU's."""
    return torch.Generator("cpu" if is_xla(placed(device)) else device)


def get_device_module(device: Any = None) -> Any:
    is_gpu = device is None or torch.device(device).type in ("cuda", "xla")
    return cuda if is_gpu else torch.get_device_module(device)


def set_default_device(device: Any) -> None:
    torch.set_default_device(placed(device))


def raw_stream(index: int) -> int:
    return 0 if device_names.means_xla() else torch._C._cuda_getCurrentRawStream(index)


@leave_uncompiled
def addressed(value: Any, callee: Any) -> Any:
    """`value`, whose `data_ptr()` is passed to `callee`. Native code would follow that address."""
    if not (isinstance(value, torch.Tensor) and value.device.type == "xla"):
        return value
    operators.this_thread.addresses_passed += 1
    if _is_native(callee):
        raise NativeCodeError(
            f"{sys._getframe(1).f_code.co_qualname} passes an XLA tensor's address to native code"
            f" ({getattr(callee, '__name__', callee)}). Only Triton kernels can take it."
        )
    return value


def _is_native(callee: Any) -> bool:
    if callee is ctypes.c_void_p or callee is ctypes.cast or isinstance(callee, _ctypes.CFuncPtr):
        return True
    # A function of an extension module, as against `hash` or `list.append`.
    package = (getattr(callee, "__module__", None) or "builtins").split(".")[0]
    return isinstance(callee, types.BuiltinFunctionType) and package not in sys.stdlib_module_names


def generated_tree(source: Any) -> Any:
    tree = ast.parse(source) if isinstance(source, str | bytes) else copy.deepcopy(source)
    return rewriting.rewrite(tree)


def generated_code(source: Any) -> Any:
    if not isinstance(source, str | bytes):
        return source
    return compile(generated_tree(source), "<string>", "exec")


def generated_module(spec: Any) -> Any:
    if spec is not None:
        importing.also_rewrite(spec.origin)
    return spec
