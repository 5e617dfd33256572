"""The builder that a kernel runs on: arithmetic, plus loads, stores and atomics."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorDescHandle, TensorHandle

from torch_xla_triton.host.arithmetic import ArithmeticBuilder, Operation, apply
from torch_xla_triton.host.formats import numpy_type, unsigned
from torch_xla_triton.host.memory import Memory

MODULE_MAP = {"triton.language.extra.libdevice": cuda_libdevice}

_ATOMICS: dict[str, Operation] = {
    "ADD": np.add,
    "FADD": np.add,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "MIN": np.fmin,
    "MAX": np.fmax,
    "UMIN": lambda old, new: np.minimum(unsigned(old), unsigned(new)).view(old.dtype),
    "UMAX": lambda old, new: np.maximum(unsigned(old), unsigned(new)).view(old.dtype),
    "XCHG": lambda old, new: new,
}

WAITS_FOREVER = (
    "the program waits for memory to change, but the host back end runs programs one after "
    "another: waiting for a later program needs the GPU back end"
)


def _refuse_custom_float(*_: Any, **__: Any) -> None:
    raise NotImplementedError("converting float8e4b15 needs the GPU back end")


def _active(mask: Any, *arrays: np.ndarray) -> list[np.ndarray]:
    """The lanes of each array that `mask` leaves on, flattened."""
    if mask is None:
        return [array.ravel() for array in np.broadcast_arrays(*arrays)]
    on, *broadcast = np.broadcast_arrays(mask.data, *arrays)
    return [array[on] for array in broadcast]


def _expand(values: np.ndarray, mask: Any, other: Any, *arrays: np.ndarray) -> np.ndarray:
    """Undoes `_active`, with `other` or zero in the lanes that are off."""
    shape = np.broadcast(*arrays, *(given.data for given in (mask, other) if given is not None))
    if values.size == shape.size:
        return values.reshape(shape.shape)
    block = np.zeros(shape.shape, values.dtype)
    if other is not None:
        block[...] = other.data
    block[np.broadcast_to(mask.data, shape.shape)] = values
    return block


def _window(pointers_and_mask: tuple[Any, Any]) -> tuple[TensorHandle, TensorHandle]:
    pointers, mask = pointers_and_mask
    return pointers, mask if isinstance(mask, TensorHandle) else TensorHandle(mask, tl.int1)


def _padding(pointers: Any, option: Any) -> TensorHandle | None:
    if option is None or option != ir.PADDING_OPTION.PAD_NAN:
        return None
    element_type = pointers.dtype.element_ty
    return TensorHandle(np.array([np.nan]).astype(numpy_type(element_type)), element_type)


class _Descriptor(TensorDescHandle):
    is_unsigned: bool


class HostBuilder(ArithmeticBuilder):
    """Runs one launch. Trailing arguments that are ignored are cache and ordering hints."""

    module_map = MODULE_MAP

    def __init__(self, options: Any, memory: Memory) -> None:
        super().__init__()
        self.options = options
        self.codegen_fns["convert_custom_types"] = _refuse_custom_float
        self.memory = memory
        self.last_poll: np.ndarray | None = None
        """The addresses of the latest atomic or volatile read."""

    def create_load(self, pointers: Any, *hints: Any) -> TensorHandle:
        return self.create_masked_load(pointers, None, None, *hints)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> TensorHandle:
        is_volatile = hints and hints[-1] is True
        if is_volatile:
            self.last_poll = pointers.data
        element_type = pointers.dtype.element_ty
        addresses, *_ = _active(mask, pointers.data, *([] if other is None else [other.data]))
        values = self.memory.read(addresses, numpy_type(element_type))
        return TensorHandle(_expand(values, mask, other, pointers.data), element_type)

    def create_store(self, pointers: Any, values: Any, *_: Any) -> None:
        self.create_masked_store(pointers, values, None)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *_: Any) -> None:
        self.memory.write(*_active(mask, pointers.data, values.data))

    # Atomics

    def _update(self, pointers: Any, mask: Any, combine: Operation, *values: Any) -> TensorHandle:
        self.last_poll = pointers.data
        arrays = [pointers.data, *(value.data for value in values)]
        addresses, *operands = _active(mask, *arrays)
        previous = self.memory.update(addresses, combine, *operands)
        return TensorHandle(_expand(previous, mask, None, *arrays), values[0].dtype)

    def create_atomic_rmw(
        self, kind: Any, pointers: Any, values: Any, mask: Any, *_: Any
    ) -> TensorHandle:
        return self._update(pointers, mask, partial(apply, _ATOMICS[kind.name]), values)

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, *_: Any) -> TensorHandle:
        def swap(old: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.where(unsigned(old) == unsigned(expected), new, old)

        return self._update(pointers, None, swap, expected, values)

    def create_atomic_poll(self, pointers: Any, expected: Any, timeout: Any, *_: Any) -> Any:
        matched = self.create_icmpEQ(self.create_load(pointers, True), expected)
        if not isinstance(timeout, TensorHandle) and not matched.data.all():
            raise RuntimeError(WAITS_FOREVER)
        return matched

    # Block pointers

    def create_tensor_pointer_load(
        self, block: Any, boundary_check: Sequence[int], padding: Any, *hints: Any
    ) -> TensorHandle:
        pointers, mask = _window(block.materialize_pointers(boundary_check))
        return self.create_masked_load(pointers, mask, _padding(pointers, padding), *hints)

    def create_tensor_pointer_store(
        self, block: Any, values: Any, boundary_check: Sequence[int], *_: Any
    ) -> None:
        pointers, mask = _window(block.materialize_pointers(boundary_check))
        self.create_masked_store(pointers, values, mask)

    # Tensor descriptors

    def create_make_tensor_descriptor(
        self,
        base: Any,
        shape: Sequence,
        strides: Sequence,
        block_shape: Sequence[int],
        is_signed: bool,
        padding: Any,
    ) -> TensorDescHandle:
        element_type = base.dtype.element_ty
        width = numpy_type(element_type).itemsize
        if base.data.item() % 16 or any(step.data.item() * width % 16 for step in strides[:-1]):
            raise ValueError("a tensor descriptor's base and strides must be 16-byte aligned")
        descriptor = _Descriptor(base, shape, strides, block_shape, padding)
        descriptor.is_unsigned = element_type.is_int() and not is_signed
        return descriptor

    def create_descriptor_load(self, descriptor: Any, offsets: Sequence, *_: Any) -> TensorHandle:
        pointers, mask = _window(descriptor.materialize_pointers(offsets))
        return self.create_masked_load(pointers, mask, _padding(pointers, descriptor.padding))

    def create_descriptor_store(self, descriptor: Any, values: Any, offsets: Sequence) -> None:
        pointers, mask = _window(descriptor.materialize_pointers(offsets))
        self.create_masked_store(pointers, values, mask)

    def create_descriptor_reduce(
        self, kind: Any, descriptor: Any, values: Any, offsets: Sequence
    ) -> None:
        name = kind.name
        if descriptor.is_unsigned and name in ("MIN", "MAX"):
            name = f"U{name}"
        pointers, mask = _window(descriptor.materialize_pointers(offsets))
        self._update(pointers, mask, partial(apply, _ATOMICS[name]), values)

    def create_descriptor_gather(
        self, descriptor: Any, rows: Any, column: Any, *_: Any
    ) -> TensorHandle:
        loaded = [
            self.create_descriptor_load(descriptor, [TensorHandle(row, rows.dtype), column])
            for row in rows.data.reshape(-1, 1)
        ]
        return TensorHandle(np.concatenate([row.data for row in loaded]), loaded[0].dtype)
