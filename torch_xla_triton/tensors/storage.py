"""Reading and writing the storage behind a lazy tensor. csrc/torch does the work.

Note [Views]

XLA has values, and no memory that two tensors could share. PyTorch's functionalization imitates
shared memory on top of that, and we add the layout that the memory would have on CUDA:

- An XLA tensor is a *wrapper* around a dense value. torch_xla's operators see only that value.
- Wrappers that alias each other share a *storage*, which holds the value of their *base*.
- A *view* keeps the steps (slice, transpose, ...) that derive it from the base, and its *geometry*:
  the sizes, strides and offset that it would have on CUDA. The wrapper answers with those.
- A write gives the storage a new base. Other aliases are stale until their next use, which derives
  them from the base again.

A kernel gets a tensor's *memory* and an offset. The memory is the base, with its dimensions in the
order that CUDA would store them in (see Note [Layouts]). There is one exception. XLA takes a `view`
that CUDA refuses, such as `x.t().view(-1)`, and that is a memory of its own, as a copy would be.

Note [Deferred values]

A new view has no value yet: it starts stale. One that is only passed to a kernel never gets one, so
it costs the lazy graph nothing.

The result of `torch.empty` or a relative has none either, and is *fresh* until something uses it. A
kernel may write only part of a tensor, so normally the old value is an operand of the custom call,
aliased to the result. For `torch.empty`, XLA would first fill that with zeros: a wasted pass over
memory. A fresh tensor is therefore only a result.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_map_only

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import xlac

_PLAIN_VALUES = frozenset((type(None), bool, int, float, str, torch.dtype))

is_wrapper = torch._is_functional_tensor
was_written = torch._functionalize_has_data_mutation  # type: ignore[attr-defined]
# Tensor.is_xla, which torch's stubs lack.
is_on_xla: Callable[[torch.Tensor], bool] = operator.attrgetter("is_xla")

# _tensors.pyi describes these.
is_lazy = _tensors.is_lazy
is_fresh = _tensors.is_fresh
is_like_base = _tensors.is_like_base
is_in_base = _tensors.is_in_base
base_of = _tensors.base_of
memory_of = _tensors.memory_of
drop_old_values = _tensors.drop_old_values


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands in for another while a compiler traces an FX graph."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def overwrite(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Gives a tensor and its aliases a new value. As with a launch, autograd does not notice."""
    _tensors.write_all([tensor], [new], False)


def overwrite_all(tensors: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    _tensors.write_all(tensors, values, False)


def update(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """`overwrite`, and XLA may reuse the old buffer, as for PyTorch's in-place operators."""
    _tensors.write_all([tensor], [new], True)


def update_all(tensors: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    _tensors.write_all(tensors, values, True)


@patch(xlac.BINDINGS, "_clear_pending_irs")
def settle_first(clear: Function) -> Function:
    """This binding visits every tensor's value, and knows nothing of deferred ones."""

    @functools.wraps(clear)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _tensors.settle_deferred()
        return clear(*args, **kwargs)

    return wrapper


@patch(xlac.BINDINGS, "_replace_xla_tensor")
def derive_first(binding: Function) -> Function:
    """This binding expects a stale tensor to have a value."""

    def wrapper(tensor: torch.Tensor, new: torch.Tensor) -> Any:
        unwrap(tensor)
        return binding(tensor, new)

    return wrapper


def wrap(value: torch.Tensor) -> torch.Tensor:
    is_bare = is_on_xla(value) and not is_wrapper(value)
    return torch._to_functional_tensor(value) if is_bare else value


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    return _tensors.value_of(tensor) if is_lazy(tensor) else tensor


def on_wrappers(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` from a kernel of the dispatcher, where tensors are bare values.

    Bare values have no working views, so `function` gets wrappers, and its results lose theirs.
    Those of a factory keep them, since a call with no tensor has not passed functionalization.
    """
    # One wrapper for a tensor that is passed twice.
    wrappers: dict[int, torch.Tensor] = {}
    with functionalization_enabled():
        args, kwargs = map_tensors(
            lambda value: wrappers.setdefault(id(value), wrap(value)), (args, kwargs)
        )
        results = function(*args, **kwargs)
        return map_tensors(unwrap, results) if wrappers else results


def map_tensors(change: Function, value: Any) -> Any:
    """`tree_map_only` for tensors, but several times quicker on an operator's usual arguments."""
    kind = type(value)
    if kind in _PLAIN_VALUES:
        return value
    if kind is tuple or kind is list:
        return kind([map_tensors(change, item) for item in value])
    if kind is dict:
        return {name: map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, torch.Tensor):
        return change(value)
    return tree_map_only(torch.Tensor, change, value)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Defers values again, which `convolution_backward` turns off. See Note [Deferred values]."""
    before = _tensors.set_deferring(True)
    try:
        yield
    finally:
        _tensors.set_deferring(before)


@contextlib.contextmanager
def functionalization_enabled() -> Iterator[None]:
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        yield
