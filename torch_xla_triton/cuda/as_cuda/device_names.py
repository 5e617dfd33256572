"""Decides what the name "cuda" means to rewritten code. See Note [As CUDA]."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from torch_xla_triton.compile.constants import fold_while_compiling, tensors_being_compiled
from torch_xla_triton.cuda.as_cuda import importing, numbering
from torch_xla_triton.cuda.as_cuda.importing import DEFAULT_PACKAGES
from torch_xla_triton.cuda.as_cuda.rewriting import HELPER
from torch_xla_triton.launch import driver
from torch_xla_triton.runtime import options


def is_rewritten(frame: FrameType) -> bool:
    return HELPER in frame.f_globals


def _rewritten_frames() -> Iterator[FrameType]:
    """From the innermost call outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_rewritten(frame):
            yield frame
        frame = frame.f_back


@fold_while_compiling
def is_rewritten_module(name: str | None) -> bool:
    return HELPER in getattr(sys.modules.get(name or ""), "__dict__", ())


@fold_while_compiling
def keeps_the_name(module: str | None) -> bool:
    """Whether "cuda" is passed as it is to a function of this module."""
    if is_rewritten_module(module):
        return True
    if not importing.is_whole_program or module is None:
        return False
    # Any other Python code has no tensors. It may store the name, or use CUDA by itself.
    is_python = (getattr(sys.modules.get(module), "__file__", None) or "").endswith(".py")
    return is_python and module.partition(".")[0] not in (*importing.NEVER, "functools")


def _device_types(values: Iterable[Any]) -> set[str]:
    types = set()
    for value in values:
        for item in value[:64] if type(value) in (tuple, list) else (value,):
            if issubclass(type(item), torch.Tensor):
                types.add(item.device.type)
    return types & {"cuda", "xla"}


@fold_while_compiling
def means_xla() -> bool:
    """True, unless the nearest rewritten function that holds any GPU tensor has only CUDA's.

    That lets a package serve real CUDA tensors in the same process.
    """
    if importing.is_whole_program or not driver.cuda_in_use():
        return True
    types = _device_types(tensors_being_compiled())
    for frame in _rewritten_frames():
        if types:
            break
        if frame.f_code.co_name != "<module>":
            types = _device_types(frame.f_locals.values())
    return types != {"cuda"}


def _was_handed_in(device: str | int) -> bool:
    """Whether code that is not rewritten passed this name to a default package, and meant CUDA."""
    frames = list(_rewritten_frames()) if type(device) is str and torch.cuda.is_available() else []
    if not frames or frames[-1].f_globals.get("__name__", "").split(".")[0] not in DEFAULT_PACKAGES:
        return False
    names, _, keywords, values = inspect.getargvalues(frames[-1])
    given = [*map(values.get, names), values.get(keywords or "", {}).get("device")]
    return any(value is device for value in given)


@fold_while_compiling
def on_xla(device: str | int) -> str | int:
    """The XLA device for "cuda", "cuda:1" or 1. Any other name stays as it is."""
    kind, _, index = (device if isinstance(device, str) else f"cuda:{device}").partition(":")
    if importing.is_whole_program and kind in ("cuda", "xla") and (index.isdecimal() or not index):
        return f"xla:{0 if numbering.has_one_gpu() else index}" if index else "xla"
    if kind != "cuda" or index.startswith("-") or not means_xla() or _was_handed_in(device):
        return device
    if index not in ("", "0") and index == _own_ordinal():
        index = "0"
    return f"xla:{index}" if index else "xla"


@fold_while_compiling
def object_on_xla(device: torch.device) -> torch.device:
    """In a whole program, a `torch.device` may also come from a pickle or from argparse."""
    return torch.device(on_xla(str(device))) if importing.is_whole_program else device


def _own_ordinal() -> str | None:
    """The number of this process's GPU, if it is one of several local ones. XLA calls that 0."""
    process = options.current_process()
    return str(process.local_rank) if process.local_size > 1 else None


def resolved(device: Any) -> Any:
    """For an argument of `torch.cuda`'s, where None means the current GPU."""
    if device is None:
        return "xla" if means_xla() else None
    if isinstance(device, torch.device):
        return object_on_xla(device)
    return on_xla(device) if type(device) in (str, int) else device
