"""Reading and writing the storage behind a lazy tensor: PyTorch's private functionalization API.

Note [Views]

XLA has values, and no memory that two tensors could share. PyTorch's functionalization imitates
shared memory on top of that:

- An XLA tensor is a *wrapper* around a dense value.
- Wrappers that alias each other share a *storage*, which holds the value of their *base*.
- A view keeps the *steps* (slice, transpose, ...) that derive it from the base.
- A write gives the wrapper a new value, and is then *committed*: the steps are undone to make a
  new base. Other aliases are stale until they are *synced*, which derives them from the base again.

A kernel needs real memory, so a launch works out what CUDA would have given it:

- A *whole* tensor is all of its base, in order: the base itself, or a reshape of it. Its own value
  is the kernel's buffer.
- A contiguous part of a base is passed as the base's buffer and an offset. Replaying the steps on a
  meta tensor gives the offset (see geometry.py).
- Any other view is passed as its own dense value, which agrees with the strides that it reports.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _functionalization
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_map_only

from torch_xla_triton import _C

is_wrapper = torch._is_functional_tensor
is_base = torch._is_functional_tensor_base
was_written = torch._functionalize_has_data_mutation  # type: ignore[attr-defined]
view_steps = _functionalization.get_view_meta_sequence
# Tensor.is_xla, which torch's stubs lack.
is_on_xla: Callable[[torch.Tensor], bool] = operator.attrgetter("is_xla")

_unwrap = torch._from_functional_tensor
_commit = torch._functionalize_commit_update
# Syncing some views runs the graph, and on the host back end that needs the GIL. torch's binding
# would hold it, so a view is synced by `clone` instead, which like any operator releases it.
_sync = _C.make_sync(is_base, sync_base=torch._functionalize_sync, sync_view=torch.Tensor.clone)

# `overwrite(tensor, new)` gives a tensor and its aliases a new value. As with a launch on CUDA,
# autograd does not notice.
overwrite = _C.make_overwrite(_unwrap, torch._functionalize_replace, _commit, _sync)


def step_types(*names: str) -> frozenset[type]:
    return frozenset(getattr(_functionalization, f"{name}_ViewMeta") for name in names)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands in for another while a compiler traces an FX graph."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def is_lazy(tensor: Any) -> bool:
    """Whether `tensor` is a real XLA tensor, which the rest of this module requires."""
    return is_on_xla(tensor) and not is_traced(tensor) and is_wrapper(tensor)


def base_of(view: torch.Tensor) -> torch.Tensor:
    """A new alias of the base. `Tensor._base` is lost by detach() and in inference mode."""
    alias = torch._to_functional_tensor(_unwrap(view))
    if not was_written(view):
        # A sync does nothing if the wrapper has seen as many writes as its storage. Neither has
        # seen any, so the new wrapper gets a write of its own.
        _commit(alias)
        _sync(alias)
    # It now shares the view's storage but has no steps, so a sync gives it the base's value.
    torch._functionalize_unsafe_set(alias, view)
    _sync(alias)
    return alias


def apply_steps(base: torch.Tensor, steps: Sequence[Any]) -> torch.Tensor:
    """Derives from `base` the same view, as a true view."""
    return _functionalization.apply_view_meta_sequence(base, list(map(_as_true_view, steps)))


def _as_true_view(step: Any) -> Any:
    # This one is a true view already, and its as_tuple() reads freed memory.
    if isinstance(step, _functionalization._unsafe_view_ViewMeta):  # type: ignore[attr-defined]
        return step
    fields = list(step.as_tuple())
    mode = [type(field) for field in fields].index(_functionalization.InverseReturnMode)  # type: ignore[attr-defined]
    fields[mode - 1] = True  # reapply_views
    return type(step)(tuple(fields))


def update(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """`overwrite`, and XLA may reuse the old buffer, as for PyTorch's in-place operators."""
    if is_base(tensor):
        torch._propagate_xla_data(_unwrap(tensor), _unwrap(new))
        overwrite(tensor, new)
    else:
        old_base = _unwrap(base_of(tensor))
        torch._propagate_xla_data(_unwrap(tensor), _unwrap(new))
        overwrite(tensor, new)
        torch._propagate_xla_data(old_base, _unwrap(base_of(tensor)))


def drop_old_value(view: torch.Tensor) -> None:
    """An alias keeps its old value until it is next used, and a sync would compute that too."""
    _sync(view)
    if view._base is not None:
        _sync(view._base)


def commit_to_base(tensor: torch.Tensor) -> None:
    """Carries to the base a value that torch_xla put into a view directly."""
    if is_wrapper(tensor) and not is_base(tensor):
        _commit(tensor)
        _sync(tensor)


def wrap(value: torch.Tensor) -> torch.Tensor:
    is_bare = is_on_xla(value) and not is_wrapper(value)
    return torch._to_functional_tensor(value) if is_bare else value


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    if not is_lazy(tensor):
        return tensor
    _sync(tensor)
    return _unwrap(tensor)


def on_wrappers(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` from a kernel of the dispatcher, where tensors are bare values.

    Bare values have no working views, so `function` gets wrappers, and its results lose theirs.
    """
    # One wrapper for a tensor that is passed twice.
    wrappers: dict[int, torch.Tensor] = {}
    with functionalization_enabled():
        args, kwargs = tree_map_only(
            torch.Tensor, lambda value: wrappers.setdefault(id(value), wrap(value)), (args, kwargs)
        )
        return tree_map_only(torch.Tensor, unwrap, function(*args, **kwargs))


@contextlib.contextmanager
def functionalization_enabled() -> Iterator[None]:
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        yield
