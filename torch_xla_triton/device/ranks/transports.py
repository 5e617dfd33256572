"""The ways in which tensors reach the other ranks of a group. See Note [Ranks]."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_triton.xla import xlac

# By their names in `ReduceOp`.
XLA_REDUCTIONS = {"SUM": "sum", "PRODUCT": "mul", "MIN": "min", "MAX": "max"}


class Transport(Protocol):
    """Each result is a new tensor. `rows` has a row for each rank, and `flat` is like one row."""

    def all_reduce(self, flat: torch.Tensor, reduction: str) -> torch.Tensor: ...

    def reduce_scatter(self, rows: torch.Tensor, reduction: str) -> torch.Tensor: ...

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor: ...

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor: ...


class Alone:
    """For a group of one, and for tensors with no elements."""

    def __init__(self, size: int) -> None:
        self._size = size

    def all_reduce(self, flat: torch.Tensor, reduction: str) -> torch.Tensor:
        return flat.clone()

    def reduce_scatter(self, rows: torch.Tensor, reduction: str) -> torch.Tensor:
        return rows[0].clone()

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.expand(self._size, -1).clone()

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.clone()


def _sync() -> None:
    torch_xla.sync(reset_scope=False)


class ThroughXla:
    """NCCL. Each collective is an XLA program of its own, so that all ranks run the same one."""

    def __init__(self, members: list[int], replicas: int) -> None:
        # XLA wants every replica in a group, though only this group's members run the program.
        others = [replica for replica in range(replicas) if replica not in members]
        self._size = size = len(members)
        self._groups = [members, *(others[at : at + size] for at in range(0, len(others), size))]
        # Holds an element of each result of this backward pass, or XLA would drop unused ones.
        self._deferred: list[torch.Tensor] = []

    def _run(
        self, collective: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor
    ) -> torch.Tensor:
        if not xlac.may_execute():
            return collective(tensor)  # The step is being recorded, and will run whole.
        tensor = tensor.clone()
        _sync()
        result = collective(tensor)
        _sync()
        return result

    def _finish_deferred(self) -> None:
        if self._deferred:
            _sync()
            self._deferred.clear()

    def all_reduce(self, flat: torch.Tensor, reduction: str) -> torch.Tensor:
        def collective(tensor: torch.Tensor) -> Any:
            kind = XLA_REDUCTIONS[reduction]
            return xm.all_reduce(kind, tensor, groups=self._groups, pin_layout=False)

        is_gradient = flat.is_floating_point() and torch._C._current_graph_task_id() != -1
        if not (is_gradient and len(self._groups) == 1 and xlac.may_execute()):
            return self._run(collective, flat)
        # DDP's buckets are reduced at the end of the backward pass, so that it stays one graph.
        # torch_xla chains them by a token, which keeps XLA from reordering or merging them.
        result = collective(flat)
        self._deferred.append(result[0].clone())
        torch.autograd.Variable._execution_engine.queue_callback(self._finish_deferred)
        return result

    def reduce_scatter(self, rows: torch.Tensor, reduction: str) -> torch.Tensor:
        kind = XLA_REDUCTIONS[reduction]
        return self._run(
            lambda flat: xm.reduce_scatter(
                kind, flat, 1.0, 0, self._size, self._groups, pin_layout=False
            ),
            rows.reshape(-1),
        )

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        return self._run(
            lambda flat: xm.all_gather(flat, 0, self._groups, pin_layout=False), flat
        ).view(self._size, -1)

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        return self._run(
            lambda flat: xm.all_to_all(flat, 0, 0, self._size, self._groups, pin_layout=False),
            rows.reshape(-1),
        ).view(rows.shape)


class ThroughHost:
    """Gloo, on copies in the host's memory."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size = rank, size
        store = dist.PrefixStore("gloo", store)
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)

    def all_reduce(self, flat: torch.Tensor, reduction: str) -> torch.Tensor:
        return self._reduced(flat, reduction).to(flat.device)

    def reduce_scatter(self, rows: torch.Tensor, reduction: str) -> torch.Tensor:
        return self._reduced(rows, reduction)[self._rank].to(rows.device)

    def _reduced(self, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
        copy = copy_to_host(tensor)
        self.gloo.allreduce([copy], getattr(dist.ReduceOp, reduction)).wait()
        return copy

    def all_gather(self, flat: torch.Tensor) -> torch.Tensor:
        copy = copy_to_host(flat)
        rows = copy.new_empty(self._size, len(copy))
        self.gloo.allgather([list(rows)], [copy]).wait()
        return rows.to(flat.device)

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        copy = copy_to_host(rows)
        received = torch.empty_like(copy)
        self.gloo.alltoall_base(received, copy, [], []).wait()
        return received.to(rows.device)


def prepare_to_wait() -> None:
    """Starts this rank's pending collectives, for which another rank may be waiting."""
    if not xlac.may_execute():
        raise RuntimeError(
            "This collective goes through the host, so it cannot be part of a step that has to be"
            " one graph, as under replay. Call it outside the step."
        )
    if xlac.runtime_is_initialized():
        _sync()


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    prepare_to_wait()
    return tensor.to("cpu", copy=True).contiguous()
