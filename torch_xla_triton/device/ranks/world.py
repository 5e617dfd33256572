"""Which ranks there are, and whether XLA reaches them. See Note [Ranks]."""

import functools
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
import torch_xla.runtime as xr
from torch.distributed.rendezvous import _rendezvous_handlers

from torch_xla_triton.patching import Function, at_init, patch
from torch_xla_triton.runtime import backend, options
from torch_xla_triton.xla import xlac

# The port that torch_xla uses for `xla://`.
_DEFAULT_MASTER_PORT = 12355


def place() -> tuple[int, int]:
    """This process's rank, and how many there are. Under SPMD, they all are one replica."""
    if xr.is_spmd():
        return 0, 1
    if xr.process_count() > 1:
        return xr.process_index(), xr.process_count()
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank(), dist.get_world_size()
    process = options.current_process()
    return process.rank, process.world_size


def replica() -> int | None:
    """This process's number in XLA's collectives, if they reach other processes."""
    if xr.is_spmd() or not 1 < xr.process_count() == xr.global_runtime_device_count():
        return None
    return xr.global_ordinal()


@patch(xlac.BINDINGS, "_xla_get_replication_devices_count")
@patch(xr, "global_device_count")
def count_ranks(count: Function) -> Function:
    """torch_xla counts only the ranks that its own launchers have started.

    `world_size` calls these two. It is not patched itself, as a program may have imported it
    already.
    """

    def wrapper() -> int:
        _, size = place()
        return size if size > 1 else count()

    return wrapper


@patch(xlac.BINDINGS, "_xla_get_default_device_ordinal")
def answer_with_rank(ordinal: Function) -> Function:
    """torch_xla's `global_ordinal` knows the rank only if XLA reaches the other processes."""

    def wrapper() -> int:
        rank, size = place()
        return rank if size > xr.process_count() else ordinal()

    return wrapper


@patch(xr, "local_ordinal")
def answer_with_local_rank(local_ordinal: Function) -> Function:
    """torch_xla knows the local rank only from its own launchers."""

    @functools.wraps(local_ordinal)
    def wrapper() -> int:
        return options.current_process().local_rank if place()[1] > 1 else local_ordinal()

    return wrapper


@patch(dist.distributed_c10d, "_update_default_pg")
def count_again(set_default_group: Function) -> Function:
    """torch_xla caches the world size and the rank, perhaps from before there was a group."""

    def wrapper(group: Any) -> None:
        set_default_group(group)
        xr._WORLD_SIZE = xr._ORDINAL = None

    return wrapper


def rendezvous(url: str, **settings: Any) -> Iterator[tuple[dist.Store, int, int]]:
    given, process = dict(parse_qsl(urlparse(url).query)), options.current_process()
    if not os.environ.get("WORLD_SIZE") and (task := options.slurm_task()):
        process = task
        if not os.environ.get("MASTER_ADDR") and options.integer("SLURM_STEP_NUM_NODES", 1) > 1:
            raise ValueError(
                "srun's tasks are on several machines. Set MASTER_ADDR to the name of the first."
            )
    size = int(given.get("world_size", process.world_size))
    if size == 1 and threading.current_thread() is not threading.main_thread():
        refuse_threads()
    address = os.environ.get("MASTER_ADDR") or "localhost"
    address = f"[{address}]" if ":" in address else address
    port = options.integer("MASTER_PORT", _DEFAULT_MASTER_PORT)
    rank = int(given.get("rank", process.rank))
    return dist.rendezvous(f"tcp://{address}:{port}", rank, size, **settings)


@at_init()
def _register_rendezvous() -> None:
    """torch_xla's handler of `xla://` ignores the rank and world size that it is given."""
    _rendezvous_handlers["xla"] = rendezvous


def refuse_threads() -> None:
    """XLA's host client runs one collective at a time, so each thread would wait for the others."""
    if place()[1] == 1 and xr.world_size() > 1:
        raise RuntimeError(
            "These ranks are threads of torch_xla.launch, which cannot take part in collectives."
            " Start a process for each with torchrun, or use SPMD."
        )


def check_reach() -> None:
    refuse_threads()
    _, size = place()
    if size > 1 and replica() is None:
        remedy = (
            'Call init_process_group("xla"), or set RANK and WORLD_SIZE, before the first XLA'
            " tensor."
            if backend.current().on_gpu
            else "The host back end never does: use torch.distributed, with the back end 'xla'."
        )
        raise RuntimeError(
            f"This collective of xla_model has to span {size} ranks, but XLA does not reach the"
            f" others. {remedy}"
        )


def connect(store: dist.Store, rank: int, size: int) -> None:
    """Starts XLA on all ranks together, unless one has started it alone.

    torch_xla's coordinator takes its settings from the environment. What a launcher has put there
    stays.
    """
    if not backend.current().on_gpu or size == 1:
        return
    hostname = socket.gethostname()
    if rank == 0:
        with socket.create_server(("", 0)) as listener:
            store.set("port", str(listener.getsockname()[1]))
    store.set(f"machine {rank}", "" if xlac.runtime_is_initialized() else hostname)
    machines = [store.get(f"machine {other}").decode() for other in range(size)]
    if not all(machines):
        return
    if options.current_process().world_size == 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if options.current_process().world_size == size:
        os.environ.setdefault("MASTER_ADDR", machines[0] if len({*machines}) > 1 else "localhost")
        os.environ.setdefault("XLA_COORDINATOR_PORT", store.get("port").decode())
        if "LOCAL_RANK" not in os.environ:
            os.environ.setdefault("PJRT_LOCAL_PROCESS_RANK", str(machines[:rank].count(hostname)))
    xlac.start_runtime()
