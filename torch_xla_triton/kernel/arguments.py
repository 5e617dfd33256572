"""The kinds of value that a launch takes, and where tensors hide in them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from triton.runtime.jit import MockTensor, TensorWrapper

PLAIN_TYPES = frozenset((int, float, bool, str, type(None)))


def tensor_in(value: Any) -> torch.Tensor | None:
    """`value` itself, or the tensor behind `triton.reinterpret` or a tensor descriptor."""
    if isinstance(value, torch.Tensor):
        return value
    if type(value) in PLAIN_TYPES:
        return None
    base = getattr(value, "base", None)
    return tensor_in(base) if isinstance(base, (torch.Tensor, TensorWrapper)) else None


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from tensors_in(value)
        elif (tensor := tensor_in(value)) is not None:
            yield tensor


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    return tuple_like(value, [map_leaves(function, item) for item in value])


def tuple_like(value: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    def replace(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return function(leaf)
        if tensor_in(leaf) is None:
            return leaf
        holder = copy.copy(leaf)
        holder.base = replace(leaf.base)
        return holder

    return map_leaves(replace, value)


def without_address(value: Any) -> Any:
    """`value`, such that Triton can specialize on it without calling a tensor's `data_ptr()`."""

    def replace(leaf: Any) -> Any:
        return MockTensor(leaf.dtype) if isinstance(leaf, torch.Tensor | TensorWrapper) else leaf

    return map_leaves(replace, value)


def bind(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each parameter of a jit function with its value, for a call that Triton has accepted."""
    rest = (kwargs.get(p.name, p.default) for p in function.params[len(args) :])
    return dict(zip(function.arg_names, (*args, *rest), strict=True))
