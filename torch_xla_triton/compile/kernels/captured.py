"""A launch that Dynamo has captured, which is repeated on the tensors that its graph is given."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.compile.kernels import changing_scalars, traced
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.tensors import storage

# Stands for a tensor among the stored arguments, so that the tensor is not kept alive.
_SLOT = torch.empty(0, device="meta")
_calls: dict[int, "CapturedCall"] = {}


class CapturedCall:
    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.grid: Any = None
        self._kernel = kernel
        self._keywords = list(kwargs)
        values = (*args, *kwargs.values())
        self._strides = [tuple(map(int, t.stride())) for t in arguments.tensors_in(values)]
        self._values = arguments.map_tensors(lambda _: _SLOT, values)
        # What autotuners, heuristics and defaults supplied when the grid was computed.
        self._chosen: dict[str, Any] = {}

    def register(self) -> int:
        """The number by which `launch_captured` finds this launch."""
        _calls[id(self)] = self
        return id(self)

    def choose_config(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """The arguments that a grid function sees, apart from those of the launch itself."""
        names = self._kernel.arg_names[len(self._values) - len(self._keywords) :]

        def empty_grid(meta: dict[str, Any]) -> tuple[int]:
            self._chosen = {name: meta[name] for name in names if name not in self._keywords}
            return (0,)

        self._launch(empty_grid, tensors)
        return self._chosen

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        given = [self._as_captured(position, tensors) for position in range(len(tensors))]
        copies = [
            (tensor, copy, traced.value_of(copy))
            for tensor, copy in zip(tensors, given, strict=True)
            if copy is not tensor
        ]
        self._launch(self._checked_grid, given)
        for tensor, copy, before in copies:
            if traced.value_of(copy) is not before:
                tensor.detach().copy_(copy)

    def _as_captured(self, position: int, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Restores the strides that Dynamo assumed. For a gradient it may have guessed wrong."""
        tensor, strides = tensors[position], self._strides[position]
        dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
        if not tensor.numel() or all(size == 1 or now == then for size, now, then in dimensions):
            return tensor
        sharing = sum(other.untyped_storage() is tensor.untyped_storage() for other in tensors)
        if sharing == 1:
            copy = tensor.new_empty_strided(tensor.shape, strides)
            if storage.is_lazy(copy) or traced.dense_block(copy) is not None:
                return copy.copy_(tensor.detach())
        raise self._refusal(
            f"was captured with a tensor of strides {strides}, which now has {tensor.stride()}."
            " Pass contiguous() tensors."
        )

    def _checked_grid(self, meta: dict[str, Any]) -> Any:
        for name, value in self._chosen.items():
            if meta[name] is not value and meta[name] != value:
                raise self._refusal(
                    f"was captured with {name}={value}, but now has {name}={meta[name]}."
                )
        return self.grid

    def _launch(self, grid: Any, tensors: Sequence[torch.Tensor]) -> None:
        remaining = iter(tensors)
        values = arguments.map_tensors(lambda _: next(remaining), self._values)
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        self._kernel[grid](*values[:count], **kwargs)

    def _refusal(self, problem: str) -> Exception:
        return NotImplementedError(f"Triton kernel '{jit.name_of(self._kernel)}' {problem}")


@torch.fx.node.has_side_effect
def launch_captured(number: int, /, *tensors: torch.Tensor, **scalars: Any) -> None:
    """`scalars` are those that change between calls, by the names of their parameters."""
    numbers = {name: changing_scalars.as_tensor(value) for name, value in scalars.items()}
    token = changing_scalars.current.set(numbers)
    try:
        _calls[number](tensors)
    finally:
        changing_scalars.current.reset(token)
