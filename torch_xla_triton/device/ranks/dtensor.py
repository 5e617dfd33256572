"""`DeviceMesh` and `DTensor` between ranks. See Note [Ranks].

PyTorch leaves a mesh of the type "xla" to torch_xla's SPMD, in which one process has many devices.
Between ranks it has to be a mesh like CUDA's, with a process group for each dimension.
"""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch.distributed.device_mesh import DeviceMesh

from torch_xla_triton.device import seeding
from torch_xla_triton.dispatch import kernels, override, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import options

_MEAN, _SUM = 1, 2


def is_of_ranks(mesh: Any) -> bool:
    return hasattr(mesh, "_coordinate_on_dim") and mesh.device_type == "xla"


def _rank_count() -> int:
    """0 in a process that is no rank."""
    if xr.is_spmd():
        return 0
    if dist.is_initialized():
        return dist.get_world_size()
    size = options.current_process().world_size
    return size if size > 1 or dist.is_torchelastic_launched() else 0


def join_ranks() -> None:
    """PyTorch's own default would be a group of Gloo or NCCL."""
    if not dist.is_initialized():
        dist.init_process_group("xla", "xla://")


@patch(DeviceMesh, "__init__")
def with_process_groups(initialize: Function) -> Function:
    """A mesh of the type "xla" would have no process groups, and no place for this rank."""

    @functools.wraps(initialize)
    def wrapper(mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
        initialize(mesh, *args, **kwargs)
        if mesh.device_type != "xla" or mesh.mesh.numel() > _rank_count():
            return
        if kwargs.get("_init_backend", True):
            join_ranks()
            mesh._init_process_groups(kwargs.get("backend_override") or ((None, None),) * mesh.ndim)
        # Those layers also call a DTensor before functionalization would wrap its results.
        registry.install_stage(Stage.USER_MODES)
        places = (mesh.mesh == dist.get_rank()).nonzero().tolist()
        mesh._coordinate_on_dim = places[0] if places else None

    return wrapper


class _Unrecognized(str):
    """A mesh's device type, until it is compared. That one comparison fails."""

    mesh: DeviceMesh

    def __eq__(self, other: object) -> bool:
        self.mesh.device_type = "xla"
        return False

    __hash__ = str.__hash__


def _call_as_for_cuda(name: str, target: Any, mesh: DeviceMesh, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of PyTorch's that begins by handing a mesh of XLA's to torch_xla."""
    mesh.device_type = unrecognized = _Unrecognized("xla")
    unrecognized.mesh = mesh
    try:
        return getattr(sys.modules["torch.distributed.tensor"], name)(target, mesh, *args, **kwargs)
    finally:
        mesh.device_type = "xla"


@patch("torch_xla.distributed.spmd", "xla_distribute_tensor")
def tensor_between_ranks(for_spmd: Function) -> Function:
    """`distribute_tensor` would turn SPMD on in each rank.

    It is not patched itself, as a program may have imported it already.
    """

    @functools.wraps(for_spmd)
    def wrapper(tensor: torch.Tensor, device_mesh: Any, placements: Any = None) -> Any:
        if not is_of_ranks(device_mesh):
            return for_spmd(tensor, device_mesh, placements)
        source = sys._getframe(1).f_locals.get("src_data_rank", 0)  # PyTorch does not pass it on.
        return _call_as_for_cuda(
            "distribute_tensor", tensor, device_mesh, placements, src_data_rank=source
        )

    return wrapper


@patch("torch_xla.distributed.spmd", "xla_distribute_module")
def module_between_ranks(for_spmd: Function) -> Function:
    """`distribute_module` would turn SPMD on in each rank."""

    @functools.wraps(for_spmd)
    def wrapper(module: Any, device_mesh: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not is_of_ranks(device_mesh):
            return for_spmd(module, device_mesh, *args, **kwargs)
        return _call_as_for_cuda("distribute_module", module, device_mesh, *args, **kwargs)

    return wrapper


@patch("torch.optim.adam", "adam", outermost=True)
@patch("torch.optim.adamw", "adam", outermost=True)
def update_own_shards(adam: Function) -> Function:
    """Adam would trace DTensors operator by operator, and `fused=True` would fail.

    It treats each element alone, so where a weight, its gradient and its state are sharded alike,
    it can take this rank's shards.
    """

    @functools.wraps(adam)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        lists = args[:5]  # The weights, their gradients, and three kinds of state.
        if len(lists) == 5 and lists[0] and _is_dtensor_on_xla(lists[0][0]):
            rows = zip(*filter(None, lists), strict=True)
            if not kwargs.get("differentiable") and all(map(_are_sharded_alike, rows)):
                shards = ([getattr(t, "_local_tensor", t) for t in tensors] for tensors in lists)
                args = (*shards, *args[5:])
        adam(*args, **kwargs)

    return wrapper


def _is_dtensor_on_xla(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor") and tensor.device.type == "xla"


def _are_sharded_alike(tensors: Sequence[Any]) -> bool:
    first, *others = [
        (t.device_mesh, t.placements) if _is_dtensor_on_xla(t) else (None, ()) for t in tensors
    ]
    return all(other == first for other in others) and not any(p.is_partial() for p in first[1])


@override("nll_loss_backward nll_loss2d_backward", Stage.REWRITE, with_name=True)
def _mean_over_all_shards(name: str, grad: torch.Tensor, *args: Any) -> Any:
    """torch_xla counts the targets again, and would find only those of this rank's shard."""
    scores, target, weight, reduction, ignored, total = args
    if reduction != _MEAN or not _is_dtensor_on_xla(scores):
        return NotImplemented
    total = total.redistribute(placements=[dist.tensor.Replicate()] * total.device_mesh.ndim)
    share = grad / (total + (total == 0))
    return kernels.find(name)(share, scores, target, weight, _SUM, ignored, total)


@patch("torch.distributed.tensor._random:OffsetBasedRNGTracker", "_distribute_region")
def with_a_seed_for_each_shard(region: Function) -> Function:
    """DTensor gives each shard an offset in CUDA's random state, and XLA's state has none.

    Each shard gets a seed instead. Ranks that hold copies of a shard draw the same numbers.
    """

    @contextlib.contextmanager
    def on_xla(spec: Any, generator: torch.Generator | None) -> Iterator[None]:
        place = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
        shard = [index for index, placement in place if placement.is_shard()]
        state = afterwards = seeding.get_state()
        if generator is None:
            afterwards = _seed_from(state)
        else:
            state = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        seeding.set_state(_seed_from(state, shard))
        try:
            yield
        finally:
            seeding.set_state(afterwards)

    @functools.wraps(region)
    def wrapper(tracker: Any, spec: Any, generator: torch.Generator | None = None) -> Any:
        if spec.mesh.device_type != "xla":
            return region(tracker, spec, generator)
        is_enabled = tracker.distribute_region_enabled
        return on_xla(spec, generator) if is_enabled else contextlib.nullcontext()

    return wrapper


def _seed_from(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
