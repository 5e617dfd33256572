"""`shard_map`: runs a function, kernels included, on each device's own shard."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.distributed.spmd as xs

from torch_xla_triton.tensors import storage
from torch_xla_triton.xla.sharding import Sharding, Spec, working_on_shards


def shard_map(
    function: Callable[..., Any],
    mesh: xs.Mesh,
    in_specs: Sequence[Spec | None],
    out_specs: Spec | list[Spec],
) -> Callable[..., Any]:
    """Under SPMD, a version of `function` that sees local shards and needs no collective.

    Gradients, and writes to a shard, reach the argument. The gradient of an argument that is
    replicated along a mesh axis is summed over that axis, which does take a collective.

    Args:
        function: Takes shards and returns a shard, or a tuple of them. Any other tensor that it
            reads is whole on each device.
        mesh: The device mesh.
        in_specs: A partition spec, as for `mark_sharding`, for each argument; None for an argument
            that is no tensor.
        out_specs: The partition spec of the result, or a list of them if there are several. A
            result must be the same all along each mesh axis that its spec does not name.

    Example:
        Under `torch_xla.runtime.use_spmd()`, each device scales its own rows::

            mesh = torch_xla.distributed.spmd.get_1d_mesh("rows")
            spec = ("rows", None)
            doubled = torch_xla_triton.shard_map(lambda x: 2 * x, mesh, [spec], spec)(x)
    """

    @torch.compiler.disable
    @functools.wraps(function)
    def on_shards(*args: Any) -> Any:
        if not torch_xla.runtime.is_spmd():
            raise RuntimeError("shard_map needs SPMD: call torch_xla.runtime.use_spmd() first.")
        if len(args) != len(in_specs):
            raise TypeError(
                f"shard_map has {len(in_specs)} in_specs, but got {len(args)} arguments."
            )
        values = [a.global_tensor if isinstance(a, xs.XLAShardedTensor) else a for a in args]
        arguments = {
            position: _Argument(value, Sharding(mesh, spec, value, f"argument {position}"))
            for position, (value, spec) in enumerate(zip(values, in_specs, strict=True))
            if isinstance(value, torch.Tensor)
        }
        shards = [arguments[i].shard if i in arguments else v for i, v in enumerate(values)]
        with working_on_shards():
            results = function(*shards)
        for argument in arguments.values():
            argument.write_back([other.whole for other in arguments.values()])

        if isinstance(results, torch.Tensor):
            return _Join.apply(results, Sharding(mesh, out_specs, results, "the result"))
        if results is None:
            return None
        if len(results) != len(out_specs):
            raise TypeError(
                f"shard_map has {len(out_specs)} out_specs, but got {len(results)} results."
            )
        return tuple(
            _Join.apply(result, Sharding(mesh, spec, result, f"result {position}"))
            for position, (result, spec) in enumerate(zip(results, out_specs, strict=True))
        )

    return on_shards


class _Argument:
    def __init__(self, whole: torch.Tensor, sharding: Sharding) -> None:
        self.whole, self._sharding = whole, sharding
        self.shard = _Split.apply(whole, sharding)
        self._history = self.shard.grad_fn

    def write_back(self, arguments: Sequence[torch.Tensor]) -> None:
        if not storage.was_written(self.shard):
            return
        memory = self.whole.untyped_storage()
        if sum(other.untyped_storage() is memory for other in arguments) > 1:
            raise NotImplementedError(
                f"shard_map: {self._sharding.name} is written, and shares memory with another."
            )
        if self.shard.grad_fn is self._history:
            storage.update(self.whole, self._sharding.join(self.shard))
        else:
            self.whole.copy_(_Join.apply(self.shard, self._sharding))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, sharding: Sharding) -> torch.Tensor:
        ctx.sharding = sharding
        return sharding.split(whole)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.sharding.join_and_sum(gradient), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, sharding: Sharding) -> torch.Tensor:
        ctx.sharding = sharding
        return sharding.join(shard)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Each copy of a replicated result takes an equal part, as the parts are summed later.
        shard, copies = ctx.sharding.split(gradient), ctx.sharding.copies
        return shard if copies == 1 else shard / copies, None
