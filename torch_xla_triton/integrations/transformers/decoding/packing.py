"""Takes a nest of containers, caches and outputs apart into its XLA tensors and all the rest."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac


class Unfit(Exception):
    """A call cannot run at fixed shapes. The message is a clause that says why."""


class Layout:
    """All but the tensors' values. It is hashed once, since it is part of each step's key."""

    def __init__(self, tree: Hashable) -> None:
        self.tree, self._hash = tree, hash(tree)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.tree == other.tree)


class Packed(NamedTuple):
    layout: Layout
    tensors: list[torch.Tensor]

    def unpack(self, tensors: Iterable[Any] | None = None) -> Any:
        """New containers, around its own tensors or the given ones."""
        return _build(self.layout.tree, iter(self.tensors if tensors is None else tensors))


def pack(value: Any) -> Packed:
    tensors: list[torch.Tensor] = []
    return Packed(Layout(_describe(value, tensors)), tensors)


def _is_of_a_cache(kind: type) -> bool:
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if storage.is_on_xla(value):
            tensors.append(value)
            return "tensor", value.shape, value.dtype
        if value.dim():
            raise Unfit("it is given a tensor that is not on XLA")
        return "scalar", value.dtype, value.item()
    if isinstance(value, dict):
        return "mapping", kind, tuple((k, _describe(v, tensors)) for k, v in value.items())
    if isinstance(value, list | tuple):
        return "sequence", kind, tuple(_describe(item, tensors) for item in value)
    if _is_of_a_cache(kind):
        return "object", kind, _describe(vars(value), tensors)
    if value is None or isinstance(value, int | float | str | type | torch.dtype | torch.device):
        return "constant", kind, value
    raise Unfit(f"its inputs or its cache hold a {kind.__name__}")


def _build(tree: Any, tensors: Iterator[Any]) -> Any:
    form, kind, content = tree
    if form == "tensor":
        return next(tensors)
    if form == "scalar":
        return torch.tensor(content, dtype=kind, device="cpu")
    if form == "mapping":
        items = {key: _build(item, tensors) for key, item in content}
        return items if kind is dict else kind(**items)
    if form == "sequence":
        parts = [_build(item, tensors) for item in content]
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    if form == "object":
        vars(built := object.__new__(kind)).update(_build(content, tensors))
        return built
    return content


def read(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, and with no graph if the host knows the value. See Note [Known values]."""
    known = _tensors.known_value(tensor) if storage.is_lazy(tensor) else None
    return tensor.cpu() if known is None else known.clone()


def upload(value: Any, device: torch.device) -> Any:
    """Anything but a tensor on the CPU is kept."""
    if isinstance(value, torch.Tensor) and value.is_cpu and device.type == "xla":
        return xlac.upload(value.contiguous(), device)
    return value


def upload_numbers(device: torch.device, *numbers: float) -> torch.Tensor:
    """Never as a scalar, since equal scalars share a buffer."""
    return upload(torch.tensor(numbers, device="cpu"), device)
