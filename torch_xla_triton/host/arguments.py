"""Rebuilds a kernel's arguments from the flat values of a launch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime.interpreter import TensorHandle

from torch_xla_triton.host.formats import numpy_type


class Descriptor(NamedTuple):
    """A `TensorDescriptor` made on the host. Strides are in elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nan_padding: bool


Value = int | bytes | Descriptor

# Later Tritons turn a constant tuple into a tuple of constants.
_constant = getattr(core, "normalize_value", tl.constexpr)


class _Tuple(NamedTuple):
    items: list
    fields: Sequence[str] | None


class Parameters:
    """The parameters of a compiled kernel, each a constant, a type to fill, or a tuple of them."""

    def __init__(self, source: Any) -> None:
        self._leaf_count = 0
        self._constants = source.constants
        self._templates = {
            name: self._template(source.signature.get(name, "constexpr"), (position,))
            for position, name in enumerate(source.fn.arg_names)
        }

    def _template(self, spelling: Any, path: tuple[int, ...]) -> Any:
        if path in self._constants or spelling == "constexpr":
            return _constant(self._constants.get(path))
        if isinstance(spelling, tuple):
            items = [self._template(item, (*path, i)) for i, item in enumerate(spelling)]
            return _Tuple(items, getattr(spelling, "_fields", None))
        self._leaf_count += 1
        return tl.str_to_ty(spelling, None)

    def bind(self, semantic: Any, leaves: Sequence[Value]) -> dict[str, Any]:
        if len(leaves) != self._leaf_count:
            raise TypeError(f"expected {self._leaf_count} values, got {len(leaves)}")
        remaining = iter(leaves)
        return {name: _fill(semantic, item, remaining) for name, item in self._templates.items()}


def tuple_of(values: Iterator, fields: Sequence[str] | None) -> Any:
    items = list(values)
    return tl.tuple(items, tl.tuple_type([item.type for item in items], fields))


def _fill(semantic: Any, template: Any, leaves: Iterator[Value]) -> Any:
    if isinstance(template, _Tuple):
        return tuple_of((_fill(semantic, item, leaves) for item in template.items), template.fields)
    if not isinstance(template, core.base_type):
        return template
    leaf = next(leaves)
    if isinstance(template, core.tensor_descriptor_type) and isinstance(leaf, Descriptor):
        return _descriptor(semantic, template.block_type, leaf)
    return _scalar(semantic, template, leaf)


def _scalar(semantic: Any, dtype: Any, leaf: Value) -> Any:
    held_as = numpy_type(dtype)
    if dtype.is_ptr() and isinstance(leaf, int):
        data = np.array([leaf], held_as)
    elif isinstance(leaf, bytes) and len(leaf) == held_as.itemsize:
        data = np.frombuffer(leaf, held_as)
    else:
        raise TypeError(f"{leaf!r} is not a value of type {dtype}")
    return tl.tensor(TensorHandle(data, dtype.to_ir(semantic.builder)), dtype)


def _descriptor(semantic: Any, block_type: Any, leaf: Descriptor) -> Any:
    return semantic.make_tensor_descriptor(
        _scalar(semantic, tl.pointer_type(block_type.element_ty), leaf.address),
        [tl.constexpr(size) for size in leaf.shape],
        [tl.constexpr(stride) for stride in leaf.strides],
        [tl.constexpr(size) for size in block_type.shape],
        "nan" if leaf.nan_padding else "zero",
    )
