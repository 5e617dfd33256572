"""The bases, views and writes of the fake and functional tensors that an FX trace uses."""

from typing import Any, NamedTuple

import torch
from torch._C import _functionalization
from torch._prims_common import is_non_overlapping_and_dense
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import _detect_infra_mode

from torch_xla_triton.launch import torch_func
from torch_xla_triton.tensors import geometry, storage

_aten = torch.ops.aten
_EMPTY_OPERATORS = (
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_permuted.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
)
_RETYPING_STEPS = {
    getattr(_functionalization, f"{name}_ViewMeta")
    for name in ("view_dtype", "view_as_real", "view_as_complex")
}
_USE = "_xla_use_by_kernels"


def is_recording() -> bool:
    """False while a compiler only works out shapes, as Dynamo does."""
    return get_proxy_mode() is not None


def dense_block(tensor: torch.Tensor) -> torch.Tensor | None:
    """The largest known alias of `tensor` that has no gaps in memory."""
    candidates = (_base_of(tensor), tensor)
    return next((b for b in candidates if b is not None and is_non_overlapping_and_dense(b)), None)


def is_retyped(tensor: torch.Tensor) -> bool:
    """Whether it views its storage as another dtype."""
    if not isinstance(tensor, FunctionalTensor):
        return False
    steps = _functionalization.get_view_meta_sequence(tensor.elem)
    return not _RETYPING_STEPS.isdisjoint(map(type, steps))


def _base_of(view: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(view, FunctionalTensor):
        # A base that only the view refers to may have lost its place in the graph.
        base, mode = view._base, get_proxy_mode()
        is_lost = base is not None and mode and get_proxy_slot(base, mode.tracer, None) is None
        return None if is_lost else base
    if view.is_base_tensor():
        return view
    if is_retyped(view):
        return None  # The base would come back converted to the view's dtype.
    mode = _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    with disable_functional_mode():
        view.sync()
        base = _alias_of_base(view.elem)
    return FunctionalTensor(base, mode)


def _alias_of_base(view: torch.Tensor) -> torch.Tensor:
    alias = torch._to_functional_tensor(torch._from_functional_tensor(view))
    if not storage.was_written(view):
        # A sync does nothing if the wrapper has seen as many writes as its storage. Neither has
        # seen any, so the new wrapper gets a write of its own.
        torch._functionalize_commit_update(alias)
        torch._functionalize_sync(alias)
    # It now shares the view's storage but has no steps, so a sync gives it the base's value.
    torch._functionalize_unsafe_set(alias, view)
    torch._functionalize_sync(alias)
    return alias


def _permuted(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    # A batch ends at any operator between two launches, even a permutation that changes nothing.
    return tensor if order == sorted(order) else tensor.permute(order)


def in_memory_order(block: torch.Tensor) -> torch.Tensor:
    # In an exported program, a backward pass must reach the launch, which refuses it.
    value = block if torch.compiler.is_exporting() else block.detach()
    return _permuted(value, geometry.memory_order(block))


def is_fresh(block: torch.Tensor) -> bool:
    mode = get_proxy_mode()
    if mode is None or not isinstance(block, FunctionalTensor):
        return False
    slot = get_proxy_slot(block.from_functional(), mode.tracer, None)
    return slot is not None and slot.proxy.node.target in _EMPTY_OPERATORS


def overwrite(block: torch.Tensor, new_in_memory_order: torch.Tensor) -> None:
    """Writes without autograd seeing it, as a launch on CUDA does."""
    order = geometry.memory_order(block)
    new = _permuted(new_in_memory_order, [order.index(dim) for dim in range(block.dim())])
    if not isinstance(block, FunctionalTensor):
        if is_recording():
            block.detach().copy_(new)
        return
    assert isinstance(new, FunctionalTensor)
    value = new.from_functional()
    with disable_functional_mode():
        block.replace_(value)
        block.mark_mutation_hidden_from_autograd()
        block.commit_update()
        block.sync()


def value_of(tensor: torch.Tensor) -> Any:
    """An object that is replaced whenever `tensor` is written."""
    if storage.is_lazy(tensor):
        return storage.unwrap(storage.base_of(tensor))
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor._version


class Use(NamedTuple):
    """What kernels do with a storage."""

    # Names the kernel and the argument. None if they only read.
    writer: str | None


def note_use(tensor: torch.Tensor, writer: str | None) -> None:
    setattr(tensor.untyped_storage(), _USE, Use(writer or writer_of(tensor)))


def use_of(value: Any) -> Use | None:
    if not (storage.is_traced(value) and value.is_xla):
        return None
    return getattr(value.untyped_storage(), _USE, None)


def writer_of(value: Any) -> str | None:
    return use.writer if (use := use_of(value)) else None


@torch.compiler.allow_in_graph
def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, since the caller may already have passed those to a kernel."""
    if torch_func.is_wrapper(tensor):
        return torch_func.on_all_examples(private_copy, tensor)
    if storage.is_lazy(tensor) and not geometry.is_all_of_memory(tensor):
        return geometry.same_view(storage.memory_of(tensor).clone(), tensor)
    block = None
    if storage.is_traced(tensor) and not is_non_overlapping_and_dense(tensor):
        block = dense_block(tensor)
        if block is None or block.dtype != tensor.dtype:
            copy = tensor.new_zeros(geometry.span(tensor)).as_strided(tensor.shape, tensor.stride())
            return copy.copy_(tensor.detach())
    if block is None:
        return tensor.detach().clone()
    offset = tensor.storage_offset() - block.storage_offset()
    return block.detach().clone().as_strided(tensor.shape, tensor.stride(), offset)
