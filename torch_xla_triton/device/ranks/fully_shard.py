"""What PyTorch's `fully_shard` assumes of CUDA. See Note [Ranks]."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torch_xla_triton import _tensors
from torch_xla_triton.device import parameters
from torch_xla_triton.device.ranks import dtensor
from torch_xla_triton.device.ranks.group import Group
from torch_xla_triton.patching import Function, after_import, at_init, patch
from torch_xla_triton.tensors import storage

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_NEEDS_RANKS = (
    "fully_shard on XLA needs a process for each device, as torchrun starts them, and"
    ' init_process_group("xla") before it. Pass it no mesh, or one of the type "xla". In one'
    " process, use SPMD and torch_xla's SpmdFullyShardedDataParallel."
)


@patch(f"{_PACKAGE}._fully_shard", "_init_default_fully_shard_mesh")
def default_to_xla(default_mesh: Function) -> Function:
    """The default mesh is CUDA's or the CPU's, whatever the process group."""

    def wrapper() -> DeviceMesh:
        if isinstance(dist.group.WORLD, Group):
            return init_device_mesh("xla", (dist.get_world_size(),))
        return default_mesh()

    return wrapper


@patch(f"{_PACKAGE}._fsdp_common:DataParallelMeshInfo", "__post_init__")
def refuse_spmd(check: Function) -> Function:
    """With a mesh for SPMD, the error would only say that it has no process groups."""

    def wrapper(info: Any) -> None:
        if info.mesh.device_type == "xla" and not dtensor.is_of_ranks(info.mesh):
            raise RuntimeError(_NEEDS_RANKS)
        check(info)

    return wrapper


@patch(f"{_PACKAGE}._fully_shard", "_move_states_to_device")
def move_to_xla(move: Function) -> Function:
    """`Tensor.data` cannot be assigned between XLA and another device."""

    def wrapper(weights: list[Any], buffers: list[Any], device: torch.device) -> None:
        for tensor in (*weights, *buffers):
            if tensor.is_xla and device.type != "xla":
                raise RuntimeError(_NEEDS_RANKS)
            if device.type == "xla" and not (tensor.is_xla or tensor.is_meta):
                parameters.assign_data(tensor, tensor.detach().to(device))
        move(weights, buffers, device)

    return wrapper


@patch(f"{_PACKAGE}._fsdp_param", "free_storage")
def discard_value(free: Function) -> Function:
    """Gathered weights are freed by resizing their storage, which on XLA holds no memory."""
    return lambda tensor: _tensors.discard(tensor) if storage.is_lazy(tensor) else free(tensor)


@patch(f"{_PACKAGE}._fsdp_param", "alloc_storage")
@patch(f"{_PACKAGE}._fsdp_param_group", "alloc_storage")
def allocate_nothing(allocate: Function) -> Function:
    """An XLA tensor gets its memory when it is written."""
    return lambda tensor: None if storage.is_lazy(tensor) else allocate(tensor)


@patch("torch.distributed.fsdp._flat_param:FlatParamHandle", "shard")
def refuse_flat_parameters(shard: Function) -> Function:
    """The class `FullyShardedDataParallel` would fail with an error about an invalid storage."""

    @functools.wraps(shard)
    def wrapper(handle: Any) -> None:
        if handle.device.type == "xla":
            raise NotImplementedError(
                "FullyShardedDataParallel does not work on XLA. Use torch.distributed.fsdp's"
                " fully_shard."
            )
        shard(handle)

    return wrapper


def _join_shards(
    shards: Sequence[torch.Tensor], output: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """CUDA's kernel joins them inside `output`, which the collective then overwrites."""
    return torch.cat([shard.to(output.dtype) for shard in shards]), torch.empty_like(output)


def _split_into(
    gathered: torch.Tensor, sizes: Sequence[int], dim: int = 0, *, out: Sequence[torch.Tensor]
) -> None:
    for destination, part in zip(out, gathered.split(sizes, dim), strict=True):
        destination.copy_(part)


def _chunk_cat(tensors: list[torch.Tensor], dim: int, count: int, *, out: torch.Tensor) -> None:
    out.copy_(torch._chunk_cat(tensors, dim, count))


@at_init()
def _register_copies() -> None:
    """The operators that pack and unpack its collectives have no kernels for XLA."""

    def register(collectives: Any) -> None:
        collectives.lib.impl("all_gather_copy_in", _join_shards, "XLA")
        collectives.lib.impl("split_with_sizes_copy", _split_into, "XLA")
        collectives.lib.impl("chunk_cat", _chunk_cat, "XLA")

    after_import(f"{_PACKAGE}._fsdp_collectives", register, _register_copies.__doc__)
