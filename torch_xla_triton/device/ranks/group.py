"""The process group of the back end "xla". See Note [Ranks].

Its methods are those that `torch.distributed` and DDP call.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch_xla.distributed import xla_backend

from torch_xla_triton.device.ranks import transports, world
from torch_xla_triton.device.ranks.exchange import Exchange, as_bytes, from_bytes
from torch_xla_triton.patching import Function, at_init, leave_uncompiled, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

Tensors = Sequence[torch.Tensor]


def _write(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives a collective's output its value, without telling autograd, as on CUDA."""
    if tensor.dtype != value.dtype or tensor.numel() != value.numel():
        raise ValueError(
            f"A collective's output is {tensor.dtype} of shape {list(tensor.shape)}, but its"
            f" result is {value.dtype} of shape {list(value.shape)}."
        )
    value = value.reshape(tensor.shape).to(tensor.device)
    if storage.is_lazy(tensor) and not (tensor.is_conj() or tensor.is_neg()):
        storage.update(tensor, value)
    else:
        tensor.data.copy_(value)


def _finish(outputs: Tensors, values: Sequence[torch.Tensor] | None = None) -> dist.Work:
    """Writes the outputs, and returns finished work: later operators depend on their values."""
    if values is not None:
        for output, value in zip(outputs, values, strict=True):
            _write(output, value)
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(list(outputs))
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def _to_reduce(tensor: torch.Tensor, options: Any) -> tuple[torch.Tensor, str]:
    """This rank's term, and the reduction's name.

    A group's methods take options, a ReduceOp or one of its constants.
    """
    operation = getattr(options, "reduceOp", options)
    name = "SUM" if operation is None else getattr(operation, "op", operation).name
    if name != "PREMUL_SUM" or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor, name
    _, factor = operation.__getstate__()
    if isinstance(factor, torch.Tensor):
        factor = factor.detach().reshape(()).to(tensor.device)
    return (tensor.detach() * factor).to(tensor.dtype), "SUM"


class _Receipt(dist.Work):
    """A receive in progress, whose bytes go to their tensor when it is waited for."""

    def __init__(self, work: Any, data: torch.Tensor, tensor: torch.Tensor) -> None:
        super().__init__()
        self._work, self._data, self._tensor = work, data, tensor
        self._is_written = False

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if not self._is_written:
            self._work.wait(timeout)
            _write(self._tensor, from_bytes(self._data, self._tensor.shape, self._tensor.dtype))
            self._is_written = True
        return True

    def is_completed(self) -> bool:
        return self._is_written

    def _source_rank(self) -> int:
        return self._work._source_rank()


class Group(dist.ProcessGroup):
    exchange: Exchange
    _group_name: str

    def getBackendName(self) -> str:
        return "xla"

    # PyTorch would keep the name in the group's C++ back end, but this group has none.
    def _set_group_name(self, name: str) -> None:
        self._group_name = name

    @property
    def group_name(self) -> str:
        return self._group_name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("xla")]

    def allreduce(self, tensors: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        values = [self.exchange.all_reduce(*_to_reduce(tensor, options)) for tensor in tensors]
        return _finish(tensors, values)

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: Tensors, options: Any) -> dist.Work:  # type: ignore[override]
        self._check_not_recorded("reduce")
        values = [self.exchange.all_reduce(*_to_reduce(tensor, options)) for tensor in tensors]
        return _finish(tensors, values if self.rank() == options.rootRank else None)

    def broadcast(self, tensors: Tensors, options: Any) -> dist.Work:  # type: ignore[override]
        # The source writes the result too, or its recorded step would drop the unused collective.
        return _finish(tensors, [self.exchange.broadcast(t, options.rootRank) for t in tensors])

    def _check_not_recorded(self, name: str) -> None:
        if self.size() > 1 and not xlac.may_execute():
            raise RuntimeError(
                f"{name} cannot be part of a step that has to be one graph, as under replay: the"
                f" ranks that get no result would leave it out. Use all_{name}."
            )

    def _check_count(self, name: str, tensors: Tensors) -> None:
        if len(tensors) != self.size():
            raise ValueError(f"{name} needs a list of {self.size()} tensors, not {len(tensors)}.")

    def allgather(self, lists: Any, tensors: Any, options: Any = None) -> dist.Work:
        (outputs,), (tensor,) = lists, tensors
        self._check_count("all_gather", outputs)
        if len({output.numel() for output in outputs}) == 1:
            return _finish(outputs, self.exchange.all_gather(tensor).unbind())
        sources = [tensor if rank == self.rank() else out for rank, out in enumerate(outputs)]
        return _finish(outputs, list(map(self.exchange.broadcast, sources, range(self.size()))))

    def allgather_coalesced(self, lists: Any, tensors: Tensors, options: Any = None) -> dist.Work:
        """There is a list of outputs for each rank."""
        for outputs, tensor in zip(zip(*lists, strict=True), tensors, strict=True):
            self.allgather([outputs], [tensor])
        return _finish([output for outputs in lists for output in outputs])

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, tensors: Tensors, options: Any = None
    ) -> dist.Work:
        return _finish(outputs, list(map(self.exchange.all_gather, tensors)))

    def _allgather_base(
        self, output: torch.Tensor, tensor: torch.Tensor, options: Any = None
    ) -> dist.Work:
        return self.allgather_into_tensor_coalesced([output], [tensor])

    def gather(self, lists: Any, tensors: Tensors, options: Any) -> dist.Work:  # type: ignore[override]
        self._check_not_recorded("gather")
        values = self.exchange.all_gather(tensors[0])
        if self.rank() != options.rootRank:
            return _finish([])
        self._check_count("gather", lists[0])
        return _finish(lists[0], values.unbind())

    def scatter(self, outputs: Tensors, lists: Any, options: Any) -> dist.Work:  # type: ignore[override]
        (output,), source = outputs, options.rootRank
        parts = lists[0] if self.rank() == source else [torch.zeros_like(output)] * self.size()
        self._check_count("scatter", parts)
        received = self.exchange.all_to_all(parts, [output.shape] * self.size(), are_even=True)
        return _finish(outputs, [received[source]])

    def reduce_scatter(self, outputs: Tensors, lists: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        (output,), (parts,) = outputs, lists
        self._check_count("reduce_scatter", parts)
        joined = torch.cat([part.detach().reshape(-1) for part in parts])
        sizes = [part.numel() for part in parts]
        if len(set(sizes)) == 1:
            return self._reduce_scatter_base(output, joined, options)
        values = self.exchange.all_reduce(*_to_reduce(joined, options)).split(sizes)
        return _finish(outputs, [values[self.rank()]])

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, tensors: Tensors, options: Any = None
    ) -> dist.Work:
        values = [
            self.exchange.reduce_scatter(*_to_reduce(tensor, options), output.shape)
            for output, tensor in zip(outputs, tensors, strict=True)
        ]
        return _finish(outputs, values)

    def _reduce_scatter_base(
        self, output: torch.Tensor, tensor: torch.Tensor, options: Any = None
    ) -> dist.Work:
        return self.reduce_scatter_tensor_coalesced([output], [tensor], options)

    def alltoall(self, outputs: Tensors, parts: Tensors, options: Any = None) -> dist.Work:
        shapes = [output.shape for output in outputs]
        return _finish(outputs, self.exchange.all_to_all(parts, shapes, are_even=False))

    def alltoall_base(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        received: list[int],
        sent: list[int],
        options: Any = None,
    ) -> dist.Work:
        if sent and not received:
            received = [len(output) // self.size()] * self.size()
        return _finish([output], [self.exchange.all_to_all_single(tensor, received, sent)])

    def barrier(self, opts: Any = None) -> dist.Work:
        if self.exchange.host is not None:
            transports.prepare_to_wait()
            xlac.wait_for_device()
            self.exchange.host.gloo.barrier().wait()
        return _finish([])

    @property
    def _gloo(self) -> Any:
        """Sends use Gloo. XLA's block, so two ranks that send to each other would deadlock."""
        if self.exchange.host is None:
            raise ValueError("A group of one has no other rank to send to or receive from.")
        return self.exchange.host.gloo

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> dist.Work:
        return self._gloo.send([transports.copy_to_host(as_bytes(tensors[0]))], destination, tag)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> dist.Work:
        (tensor,) = tensors
        transports.prepare_to_wait()
        data = torch.empty(tensor.numel() * tensor.itemsize, dtype=torch.uint8, device="cpu")
        if source is None:
            return _Receipt(self._gloo.recv_anysource([data], tag), data, tensor)
        return _Receipt(self._gloo.recv([data], source, tag), data, tensor)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, None, tag)


@patch(dist.distributed_c10d, "_get_object_coll_device")
def keep_objects_on_host(device_for: Function) -> Function:
    """On XLA, each size of a pickled object would compile a graph."""

    def wrapper(group: dist.ProcessGroup | None = None) -> str:
        return "cpu" if isinstance(group or dist.group.WORLD, Group) else device_for(group)

    return wrapper


def of_all_ranks() -> Group | None:
    """The default group, if it is ours and has several ranks."""
    group = dist.group.WORLD
    return group if isinstance(group, Group) and group.size() > 1 else None


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Group:
    if xr.is_spmd():
        raise RuntimeError("The back end 'xla' does not work under SPMD. Use 'gloo'.")
    if not dist.is_initialized() or size == dist.get_world_size():
        world.connect(store, rank, size)
    group = Group(rank, size)  # type: ignore[call-arg]
    group.exchange = Exchange(store, rank, size, timeout)
    return group


@at_init()
def _register_backend() -> None:
    """torch_xla's groups are lazy, so ranks that differ would pair the wrong collectives."""
    # DDP calls the group's methods from C++, also inside a compiled model.
    for method in vars(Group).values():
        leave_uncompiled(method)
    dist.Backend.register_backend("xla", _create, devices="xla")
    # torch_xla's `new_group` only tells its own groups their ranks, and drops some arguments.
    dist.new_group = xla_backend._orig_new_group_fn
    # Groups from before `init()` are changed in place, since PyTorch and DDP hold on to them.
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for old in groups:
        if type(old).__name__ == "ProcessGroupXla":
            old.exchange = Exchange(old.prefix_store, old.rank(), old.size(), old.timeout)
            old.__class__ = Group
