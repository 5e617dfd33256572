"""PyTorch saves and copies each XLA tensor by itself, since it has no storage to copy. So tensors
that shared memory no longer would.

Here each memory is moved once, and its tensors are views of the copy. Files keep PyTorch's own
format.
"""

import contextlib
import contextvars
import copy
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense
from torch.overrides import has_torch_function_unary

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.patching import Function, at_init, patch, replace
from torch_xla_triton.runtime import threads
from torch_xla_triton.tensors import addresses, geometry, layouts, storage
from torch_xla_triton.xla import checks, xlac

# Attributes of a CPU storage that is being loaded, which live as long as it does.
_DESTINATION, _UPLOADED = "_xla_destination", "_xla_uploaded"
# `torch.load` asks PyTorch's own devices first.
_PRIORITY = 90

# During `torch.save`: the CPU's copy of each memory, by its address.
_saved: contextvars.ContextVar[dict[int, torch.Tensor]] = contextvars.ContextVar("saved")
# While a file in the old format is loaded: each upload and its source.
_uploads: contextvars.ContextVar[list[tuple[torch.Tensor, torch.Tensor]]]
_uploads = contextvars.ContextVar("uploads")


def _is_plain_view(tensor: torch.Tensor) -> bool:
    """Whether it can be rebuilt from its memory, sizes, strides and offset."""
    return storage.is_lazy(tensor) and tensor.numel() > 0 and not layouts.unknown_since(tensor)


def _same_view_on_cpu(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


@patch(torch.Tensor, "__deepcopy__", cause=__doc__)
def deep_copy(original: Function) -> Function:

    @functools.wraps(original)
    def wrapper(self: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
        is_new = id(self) not in memo
        is_subclass = type(self) is not torch.Tensor and not has_torch_function_unary(self)
        if is_new and is_subclass and storage.is_lazy(self) and self.is_leaf:
            # On XLA, PyTorch would need the subclass's `clone` to keep its class.
            plain = self.detach().as_subclass(torch.Tensor).requires_grad_(self.requires_grad)
            plain.grad, plain.__dict__ = self.grad, vars(self)
            twin = memo[id(self)] = copy.deepcopy(plain, memo)
            twin.__class__ = type(self)
            return twin
        twin = original(self, memo)
        if is_new and _is_plain_view(self):
            key = "xla memory", addresses.start_of_memory(self)
            if key not in memo and geometry.is_all_of_memory(self):
                memo[key] = twin.detach()
                return twin
            if key not in memo:
                memo[key] = storage.memory_of(self).clone()
            twin.data = geometry.same_view(memo[key], self)
        return twin

    return wrapper


@replace(torch.Tensor, "__copy__")
def shallow_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`copy.copy` would give an XLA tensor memory of its own. Other tensors share theirs."""
    twin = copy._reconstruct(tensor, None, *tensor.__reduce_ex__(4))  # type: ignore[attr-defined]
    if storage.is_lazy(tensor):
        twin.data = tensor.detach()
    return twin


@patch(torch.serialization, "_save", "_legacy_save", cause=__doc__)
def save_each_memory_once(save: Function) -> Function:
    @functools.wraps(save)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()
        context.run(_saved.set, {})
        return context.run(save, *args, **kwargs)

    return wrapper


@patch(torch.serialization, "_open_zipfile_writer")
def open_after_reading(open_writer: Function) -> Function:
    """`torch.save` empties its file before it reads the tensors, so an error of Note [Checks] would
    destroy the last good checkpoint.
    """

    @contextlib.contextmanager
    def open_late(file: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:

            @functools.cache
            def opened() -> Any:
                checks.raise_failure(waits=True)
                return stack.enter_context(open_writer(file))

            yield _Proxy(opened)

    def wrapper(file: Any) -> Any:
        uses_xla = xlac.runtime_is_initialized() and not threads.is_forked()
        return (open_late if uses_xla else open_writer)(file)

    return wrapper


class _Proxy:
    def __init__(self, target: Function) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)


@patch(torch.Tensor, "_reduce_ex_internal", cause=__doc__)
def reduce_to_a_view(reduce: Function) -> Function:

    def wrapper(self: torch.Tensor, protocol: int) -> Any:
        saved = _saved.get(None)
        if saved is None or not _is_plain_view(self):
            return reduce(self, protocol)
        address = addresses.start_of_memory(self)
        if address not in saved:
            saved[address] = storage.memory_of(self).cpu()
        view = _same_view_on_cpu(saved[address], self)
        rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
        return rebuild, (view, self.dtype, str(self.device), self.requires_grad)

    return wrapper


@patch(xlac.BINDINGS, xlac.READ_ALL, outermost=True)
def read_with_their_memory(read: Function) -> Function:
    """`xm.save` reads each tensor by itself, which loses shared memory and attributes."""

    def wrapper(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # A file cannot hold one storage as two dtypes.
        keys = [
            (addresses.start_of_memory(tensor), tensor.dtype) if _is_plain_view(tensor) else index
            for index, tensor in enumerate(tensors)
        ]
        counts, memories, copies = Counter(keys), {}, []
        for key, tensor in zip(keys, tensors, strict=True):
            if isinstance(key, int) or (counts[key] == 1 and not geometry.is_all_of_memory(tensor)):
                (twin,) = read([tensor])
            else:
                if key not in memories:
                    memories[key] = storage.memory_of(tensor).cpu()
                twin = _same_view_on_cpu(memories[key], tensor)
            vars(twin).update(vars(tensor))
            copies.append(twin.detach_().requires_grad_(tensor.requires_grad))
        return copies

    return wrapper


@override("resolve_conj resolve_neg", Stage.REWRITE)
def _copy_if_computed(tensor: torch.Tensor) -> Any:
    """A conjugated or negated view has no such bit on XLA, so PyTorch would not copy it."""
    if storage.is_lazy(tensor) and not storage.is_in_base(tensor):
        return tensor.clone()
    return NotImplemented


@patch(torch.serialization, "_legacy_load")
def upload_again(load: Function) -> Function:
    """PyTorch's old format reads the values only after its tensors are built and uploaded."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()
        context.run(_uploads.set, [])
        loaded = context.run(load, *args, **kwargs)
        for uploaded, source in context[_uploads]:
            uploaded.copy_(source)
        return loaded

    return wrapper


def _upload(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    uploaded = data.to(device)
    _uploads.get([]).append((uploaded, data))
    return uploaded.detach()


def _on_xla(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Tensors that share a storage on the CPU share one on XLA."""
    data, memory = tensor.detach(), tensor.untyped_storage()
    if not data.numel() or data.is_conj() or data.is_neg():
        return _upload(data, device)
    if not hasattr(memory, _UPLOADED):
        if is_non_overlapping_and_dense(data) and data.nbytes == memory.nbytes():
            setattr(memory, _UPLOADED, _upload(data, device))
            return getattr(memory, _UPLOADED).detach()
        setattr(memory, _UPLOADED, _upload(data.new_empty(0).set_(memory), device))
    return geometry.same_view(getattr(memory, _UPLOADED), data)


@patch(torch._utils, "_rebuild_device_tensor_from_cpu_tensor", cause=__doc__)
def rebuild_with_its_memory(rebuild: Function) -> Function:

    @functools.wraps(rebuild)
    def wrapper(data: torch.Tensor, dtype: torch.dtype, saved_on: str, requires_grad: bool) -> Any:
        choose: Any = torch.serialization._serialization_tls.map_location
        if callable(choose):  # It has already placed `data`, which PyTorch overlooks.
            place = saved_on if choose(data.untyped_storage(), saved_on) is None else data.device
        else:
            place = torch._utils._get_restore_location(saved_on)
        device = torch.device(place)
        if device.type == "xla" and data.is_cpu:
            data = _on_xla(data, device)
        return data.to(device, dtype).requires_grad_(requires_grad)

    return wrapper


def is_loading() -> bool:
    """Whether `torch.load` is at work, with a `map_location`."""
    return torch.serialization._serialization_tls.map_location is not None


def note_destination(memory: Any, location: str) -> Any:
    if not location.startswith("xla"):
        return None
    setattr(memory, _DESTINATION, torch.device(location))
    return memory


@at_init()
def accept_xla_locations() -> None:
    """`torch.load(..., map_location="xla")` would fail, since no storage can move to XLA."""
    torch.serialization.register_package(_PRIORITY, lambda _: None, note_destination)


@patch(torch._utils, "_restore_device_fake_mode")
def move_to_destination(finish: Function) -> Function:
    """With `map_location="xla"` a storage stays on the CPU, so its tensors move once rebuilt."""

    def wrapper(tensor: torch.Tensor) -> torch.Tensor:
        device = getattr(tensor.untyped_storage(), _DESTINATION, None)
        if device is None:
            return finish(tensor)
        return _on_xla(tensor, device).requires_grad_(tensor.requires_grad)

    return wrapper
