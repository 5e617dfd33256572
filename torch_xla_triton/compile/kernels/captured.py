"""A launch that Dynamo has captured, which is repeated on the tensors that its graph is given."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from torch_xla_triton.compile.kernels import changing_scalars, formulas, traced, tuning
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.launch import symbolic, trials
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

Sizes = dict[sympy.Symbol, Any]

# Stands for a tensor among the stored arguments, so that the tensor is not kept alive.
_SLOT = torch.empty(0, device="meta")
# Dynamo's compiled code keeps its calls alive. An export drops that code and then traces its
# graph again, so the latest calls are held here too.
_calls: weakref.WeakValueDictionary[int, "CapturedCall"] = weakref.WeakValueDictionary()
_latest: collections.deque["CapturedCall"] = collections.deque(maxlen=16384)
_numbers = itertools.count()


class CapturedCall:
    """Its scalars, its grid and its tensors' strides may be expressions of `symbols`."""

    def __init__(
        self,
        kernel: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        strides: Sequence[tuple[Any, ...]],
    ) -> None:
        self.grid: Any = None
        self.symbols: list[sympy.Symbol] = []
        self._kernel = kernel
        self._keywords = list(kwargs)
        values = (*args, *kwargs.values())
        self._strides = strides
        self._values = arguments.map_tensors(lambda _: _SLOT, values)
        # What autotuners, heuristics and defaults supplied when the grid was computed.
        self._chosen: dict[str, Any] = {}

    def register(self) -> int:
        """The number by which `launch_captured` finds this launch."""
        _calls[number := next(_numbers)] = self
        _latest.append(self)
        return number

    def tune_once(self, tensors: Sequence[torch.Tensor], sizes: Sizes, grid_of: Function) -> None:
        """Lets the sizes of this call choose the config for all calls."""
        value_of = formulas.evaluator({s: symbolic.current(size) for s, size in sizes.items()})
        if self.grid is None:
            self._launch(functools.partial(self._only_for_trials, grid_of), tensors, value_of)
        else:
            self._launch(tuple(map(value_of, self.grid)), tensors, value_of)
        self._kernel = tuning.with_last_configs(self._kernel)

    def choose_config(
        self, tensors: Sequence[torch.Tensor], sizes: Sizes, grid_of: Function
    ) -> dict[str, Any]:
        """The arguments that a grid function sees, apart from those of the launch itself.

        `grid_of` gives the grid of this call for such arguments.
        """
        grid = functools.partial(self._only_for_trials, grid_of)
        self._launch(grid, tensors, formulas.evaluator(sizes))
        return self._chosen

    def _only_for_trials(self, grid_of: Function, meta: dict[str, Any]) -> Any:
        """An empty grid launches nothing. But an autotuner has to time each config on its own."""
        names = self._kernel.arg_names[len(self._values) - len(self._keywords) :]
        self._chosen = {
            name: arguments.map_leaves(symbolic.fixed, meta[name])
            for name in names
            if name not in self._keywords
        }
        return (0,) if trials.this_thread.trial is None else grid_of(self._chosen)

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: Sizes) -> None:
        value_of = formulas.evaluator(sizes)
        given = [
            self._as_captured(tensor, tuple(map(value_of, strides)), tensors)
            for tensor, strides in zip(tensors, self._strides, strict=True)
        ]
        copies = [
            (tensor, copy, traced.value_of(copy))
            for tensor, copy in zip(tensors, given, strict=True)
            if copy is not tensor
        ]
        self._launch(functools.partial(self._checked_grid, value_of), given, value_of)
        for tensor, copy, before in copies:
            if traced.value_of(copy) is not before:
                tensor.detach().copy_(copy)

    def _as_captured(
        self, tensor: torch.Tensor, strides: tuple[Any, ...], tensors: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Restores the strides that Dynamo assumed. For a gradient it may have guessed wrong."""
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

    def _checked_grid(self, value_of: Callable[[Any], Any], meta: dict[str, Any]) -> Any:
        for name, value in self._chosen.items():
            if meta[name] is not value and meta[name] != value:
                raise self._refusal(
                    f"was captured with {name}={value}, but now has {name}={meta[name]}."
                )
        return tuple(map(value_of, self.grid)) if isinstance(self.grid, Sequence) else self.grid

    def _launch(
        self, grid: Any, tensors: Sequence[torch.Tensor], value_of: Callable[[Any], Any]
    ) -> None:
        remaining = iter(tensors)
        values = arguments.map_leaves(value_of, self._values)
        values = arguments.map_tensors(lambda _: next(remaining), values)
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        self._kernel[grid](*values[:count], **kwargs)

    def _refusal(self, problem: str) -> Exception:
        return NotImplementedError(f"Triton kernel '{jit.name_of(self._kernel)}' {problem}")


@torch.fx.node.has_side_effect
def launch_captured(
    number: int, sizes: Sequence[Any], /, *tensors: torch.Tensor, **scalars: Any
) -> None:
    """`scalars` are those that change between calls, by the names of their parameters."""
    numbers = {name: changing_scalars.as_tensor(value) for name, value in scalars.items()}
    token = changing_scalars.current.set(numbers)
    try:
        call = _calls[number]
        call(tensors, dict(zip(call.symbols, sizes, strict=True)))
    finally:
        changing_scalars.current.reset(token)
