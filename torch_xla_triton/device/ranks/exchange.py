"""A group's collectives as functions of values, in any shape and dtype. See Note [Ranks]."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla.runtime as xr

from torch_xla_triton import _C
from torch_xla_triton.device.ranks import transports, world
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import storage

_BITWISE = ("BAND", "BOR", "BXOR")
_REDUCTIONS = (*transports.XLA_REDUCTIONS, *_BITWISE, "AVG")
_FOR_BOOLEANS = {"SUM": "MAX", "BOR": "MAX", "BAND": "MIN"}
# The dtypes that both NCCL and Gloo can reduce.
_REDUCIBLE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8),
)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Collectives that only move data send bytes, which works for every dtype and value."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if not flat.numel():
        return flat.new_empty(0, dtype=torch.uint8)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def from_bytes(data: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if not data.numel():
        return data.new_empty(shape, dtype=dtype)
    return data.reshape(-1).clone().view(dtype).view(shape)


class Exchange:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size = rank, size
        self.host = transports.ThroughHost(store, rank, size, timeout) if size > 1 else None
        if size > 1 and backend.current().on_gpu:
            # Gloo raises when a rank is missing, but XLA's collectives would wait for ever.
            _C.watch_executions(timeout.total_seconds())

    @functools.cached_property
    def _for_xla_tensors(self) -> transports.Transport:
        assert self.host is not None
        if not backend.current().on_gpu:
            return self.host
        replica, replicas = world.replica(), xr.process_count()
        gathered = torch.empty(self.size, 1, dtype=torch.int64, device="cpu")
        own = gathered.new_tensor([-1 if replica is None else replica])
        self.host.gloo.allgather([list(gathered)], [own]).wait()
        members = gathered.flatten().tolist()
        if min(members) < 0:
            reason = 'XLA was started before init_process_group("xla"), with no RANK or WORLD_SIZE'
        elif replicas % self.size:
            reason = f"XLA cannot divide {replicas} ranks into groups of {self.size}"
        else:
            return transports.ThroughXla(members, replicas)
        logging.getLogger("torch_xla_triton").warning(
            "This group's collectives go through the host, which is slow: %s.", reason
        )
        return self.host

    def _transport(self, tensor: torch.Tensor, reduction: str = "SUM") -> transports.Transport:
        if self.host is None or not tensor.numel():
            return transports.Alone(self.size)
        if storage.is_on_xla(tensor) and reduction not in _BITWISE:
            return self._for_xla_tensors
        return self.host

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """Unlike the collectives of tensors, this runs no pending graph."""
        joined = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        if self.host is not None:
            self.host.gloo.allreduce([joined], dist.ReduceOp.MAX).wait()
        return joined.bool().tolist()

    def all_reduce(self, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
        def collective(values: torch.Tensor, reduction: str) -> torch.Tensor:
            return self._transport(values, reduction).all_reduce(values.reshape(-1), reduction)

        return self._reduce(collective, tensor, reduction, tensor.shape)

    def reduce_scatter(
        self, tensor: torch.Tensor, reduction: str, shape: Sequence[int]
    ) -> torch.Tensor:
        """`tensor` holds a part of that shape for each rank."""

        def collective(values: torch.Tensor, reduction: str) -> torch.Tensor:
            rows = values.reshape(self.size, values.numel() // self.size)
            return self._transport(values, reduction).reduce_scatter(rows, reduction)

        if tensor.numel() != self.size * math.prod(shape):
            raise ValueError(
                f"reduce_scatter: an input of shape {list(tensor.shape)} does not hold"
                f" {self.size} outputs of shape {list(shape)}."
            )
        return self._reduce(collective, tensor, reduction, shape)

    def _reduce(
        self,
        collective: Callable[[torch.Tensor, str], torch.Tensor],
        tensor: torch.Tensor,
        reduction: str,
        shape: Sequence[int],
    ) -> torch.Tensor:
        tensor, dtype = tensor.detach(), tensor.dtype
        if (
            reduction not in _REDUCTIONS
            or (reduction in _BITWISE and dtype.is_floating_point)
            or (reduction == "AVG" and dtype == torch.bool)
            or (reduction not in ("SUM", "AVG") and dtype.is_complex)
        ):
            raise ValueError(f"The back end 'xla' has no ReduceOp.{reduction} for {dtype}.")
        if dtype.is_complex:
            pairs = torch.view_as_real(tensor.resolve_conj())
            return torch.view_as_complex(self._reduce(collective, pairs, reduction, (*shape, 2)))
        if dtype == torch.bool:
            tensor, reduction = tensor.to(torch.uint8), _FOR_BOOLEANS.get(reduction, reduction)
        elif dtype not in _REDUCIBLE:
            tensor = tensor.to(torch.float32 if dtype.is_floating_point else torch.int64)
        if reduction != "AVG":
            result = collective(tensor, reduction)
        elif dtype.is_floating_point:
            result = collective(tensor / self.size, "SUM")
        else:
            result = collective(tensor, "SUM").div(self.size, rounding_mode="trunc")
        return result.to(dtype).view(shape)

    def broadcast(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        if not 0 <= source < self.size:
            raise ValueError(f"broadcast: a group of {self.size} has no rank {source}.")
        data = as_bytes(tensor)
        if self.rank != source:
            data = torch.zeros_like(data)
        return from_bytes(self._transport(data).all_reduce(data, "SUM"), tensor.shape, tensor.dtype)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The ranks' tensors, stacked."""
        data = as_bytes(tensor)
        rows = self._transport(data).all_gather(data)
        return from_bytes(rows, (self.size, *tensor.shape), tensor.dtype)

    def all_to_all(
        self, parts: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], *, are_even: bool
    ) -> list[torch.Tensor]:
        """Sends a part to each rank, and receives one of each shape."""
        if not len(parts) == len(shapes) == self.size:
            raise ValueError(f"all_to_all needs an input and an output for {self.size} ranks.")
        data, dtype = list(map(as_bytes, parts)), parts[0].dtype
        width = max(map(len, data))
        if not are_even:
            width = int(self.all_reduce(torch.tensor(width, device="cpu"), "MAX"))
        rows = torch.stack([F.pad(row, (0, width - len(row))) for row in data])
        received = self._transport(rows).all_to_all(rows)
        return [
            from_bytes(row[: math.prod(shape) * dtype.itemsize], shape, dtype)
            for row, shape in zip(received, shapes, strict=True)
        ]

    def all_to_all_single(
        self, tensor: torch.Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> torch.Tensor:
        """`received` and `sent` are numbers of rows for each rank. With none, they are equal."""
        if not sent and len(tensor) % self.size:
            raise ValueError(f"all_to_all: {self.size} ranks cannot share {len(tensor)} rows.")
        even = [len(tensor) // self.size] * self.size
        shapes = [(rows, *tensor.shape[1:]) for rows in received or even]
        parts = tensor.split(list(sent or even))
        return torch.cat(self.all_to_all(parts, shapes, are_even=not (received or sent)))
