"""`shard_map`: runs a function, kernels included, on each device's own shard."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla.distributed.spmd as xs

Spec = Sequence[Any]


def shard_map(
    function: Callable[..., Any],
    mesh: xs.Mesh,
    in_specs: Sequence[Spec | None],
    out_specs: Spec | list[Spec],
) -> Callable[..., Any]:
    """Under SPMD, a version of `function` that sees local shards and needs no collective.

    Gradients flow through it as through `function`, for inputs sharded over the whole mesh.

    Args:
        function: Takes shards and returns a shard, or a tuple of them.
        mesh: The device mesh.
        in_specs: A partition spec, as for `mark_sharding`, for each argument; None for an argument
            that is no tensor.
        out_specs: The partition spec of the result, or a list of them if there are several.
    """

    @functools.wraps(function)
    def on_shards(*args: Any) -> Any:
        if len(args) != len(in_specs):
            raise TypeError(
                f"shard_map has {len(in_specs)} in_specs, but got {len(args)} arguments."
            )
        pairs = enumerate(zip(args, in_specs, strict=True))
        results = function(*(_split(position, arg, spec, mesh) for position, (arg, spec) in pairs))
        if isinstance(results, torch.Tensor):
            return _Join.apply(results, tuple(out_specs), mesh)
        return tuple(
            _Join.apply(r, tuple(spec), mesh) for r, spec in zip(results, out_specs, strict=True)
        )

    return on_shards


def _shard_counts(spec: Spec, mesh: xs.Mesh) -> list[int]:
    def size(axis: Any) -> int:
        return mesh.mesh_shape[mesh.get_axis_name_idx(axis) if isinstance(axis, str) else axis]

    groups = (() if axes is None else axes if isinstance(axes, tuple) else (axes,) for axes in spec)
    return [math.prod(map(size, group)) for group in groups]


def _split(position: int, value: Any, spec: Spec | None, mesh: xs.Mesh) -> Any:
    value = value.global_tensor if isinstance(value, xs.XLAShardedTensor) else value
    if not isinstance(value, torch.Tensor):
        return value
    counts = None if spec is None else _shard_counts(spec, mesh)
    if (
        spec is None
        or counts is None
        or len(counts) != value.dim()
        or any(size % n for size, n in zip(value.shape, counts, strict=True))
    ):
        raise ValueError(
            f"shard_map: argument {position}, of shape {tuple(value.shape)}, does not divide evenly"
            f" by the partition spec {spec}."
        )
    return _Split.apply(value, tuple(spec), mesh)


def _to_shard(tensor: torch.Tensor, spec: Spec, mesh: xs.Mesh) -> torch.Tensor:
    # The operation keeps torch_xla from annotating, or refusing, the caller's own tensor.
    own = tensor.detach().unsqueeze(0).squeeze(0).clone()
    return xs.enable_manual_sharding(own, spec, mesh=mesh).global_tensor


def _to_whole(shard: torch.Tensor, spec: Spec, mesh: xs.Mesh) -> torch.Tensor:
    shape = [
        size * count for size, count in zip(shard.shape, _shard_counts(spec, mesh), strict=True)
    ]
    return xs.disable_manual_sharding(shard.detach().clone(), spec, shape, mesh=mesh).global_tensor


def _require_whole_mesh(spec: Spec, mesh: xs.Mesh) -> None:
    if math.prod(_shard_counts(spec, mesh)) != mesh.size():
        raise NotImplementedError(
            f"shard_map has no gradient for a tensor with the partition spec {spec}: its copies'"
            " gradients would need a collective. Define backward with a shard_map of its own."
        )


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, spec: Spec, mesh: xs.Mesh) -> torch.Tensor:
        ctx.sharding = spec, mesh
        return _to_shard(tensor, spec, mesh)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        _require_whole_mesh(*ctx.sharding)
        return _to_whole(gradient, *ctx.sharding), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, spec: Spec, mesh: xs.Mesh) -> torch.Tensor:
        ctx.sharding = spec, mesh
        return _to_whole(shard, spec, mesh)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        _require_whole_mesh(*ctx.sharding)
        return _to_shard(gradient, *ctx.sharding), None, None
