"""The state of one object, as a value that can be hashed and compared. It holds no tensor."""

import ctypes
import itertools
import logging
import operator
import random
import weakref
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from torch_xla_triton.tensors import storage

# A value of these types is compared as it is.
EXACT = frozenset((bool, str, bytes, type(None), torch.dtype, torch.device, range))
PLAIN = EXACT | {int, float}
# A larger buffer is taken for a data set, and is compared only if the step's code names it.
SMALL_BUFFER = 1 << 15
LARGEST_BUFFER = 1 << 23

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
HAVE_HIDDEN_STATE = (*GENERATORS, logging.Logger, ContextVar, weakref.ref, *weakref.ProxyTypes)

_serials = itertools.count()


def of_plain(value: Any) -> Hashable:
    """Keeps 1, 1.0 and True apart, and makes a NaN equal to itself."""
    kind = type(value)
    return (value,) if kind is int else value.hex() if kind is float else value


def _serial(tensor: torch.Tensor) -> int:
    """Like an id, but never reused. It is kept on the storage so that copies do not get it."""
    memory = tensor.untyped_storage() if tensor.layout is torch.strided else tensor
    return hash((vars(memory).setdefault("_xla_serial", next(_serials)), id(tensor)))


def of_tensor(tensor: torch.Tensor, most_bytes: int) -> Hashable:
    if storage.is_on_xla(tensor):
        return _serial(tensor), tensor.shape, tensor.dtype, tensor.requires_grad
    # A CPU tensor's values become constants of the graph. They are hashed, because NumPy and
    # `.data` can change them without changing the tensor's version.
    has_bytes = tensor.is_cpu and tensor.layout is torch.strided and not storage.is_traced(tensor)
    checksum = None
    if has_bytes and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        memory = tensor.untyped_storage()
        if 0 < memory.nbytes() <= most_bytes:
            checksum = hash(ctypes.string_at(memory.data_ptr(), memory.nbytes()))
    return _serial(tensor), None if tensor.is_inference() else tensor._version, checksum


def of_buffer(value: Any, most_bytes: int) -> Hashable | None:
    """None if it exceeds `most_bytes`. Raises TypeError unless it is a buffer."""
    array = np.asarray(value) if isinstance(value, np.ndarray) else memoryview(value)
    if array.nbytes > most_bytes:
        return None
    kind = array.dtype if isinstance(array, np.ndarray) else array.format
    return kind, array.shape, hash(array.tobytes())


def of_iterator(iterator: Iterator[Any]) -> Hashable | None:
    """The iterator's position, or None if there is no way to find it."""
    if (frame := getattr(iterator, "gi_frame", None)) is not None:
        return frame.f_lasti
    remaining = operator.length_hint(iterator, -1)
    if remaining >= 0:
        return remaining
    return repr(iterator) if isinstance(iterator, itertools.count | itertools.repeat) else None


def hidden_state(value: Any) -> Any:
    """The state of an instance of one of `HAVE_HIDDEN_STATE`, in a form that can be walked."""
    if type(value) in weakref.ProxyTypes:
        try:
            return value.__repr__.__self__
        except ReferenceError:
            return None
    if isinstance(value, torch.Generator):
        return value.get_state().numpy()
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, random.Random):
        return hash(value.getstate())
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, logging.Logger):
        return value.getEffectiveLevel()
    return value.get(None) if isinstance(value, ContextVar) else value()
