"""Logits processors and stopping criteria, for a loop whose tensors are on the CPU."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_xla_triton.integrations.transformers.decoding.packing import read, upload
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import random_state


def on_the_cpu(holder: Any) -> Any:
    """A copy of a rule or a configuration, whose own tensors are on the CPU."""
    moved = copy.copy(holder)
    for name, value in vars(holder).items():
        if isinstance(value, torch.Tensor) and storage.is_on_xla(value):
            vars(moved)[name] = read(value)
        elif isinstance(value, torch.device):
            vars(moved)[name] = torch.device("cpu")
    return moved


class _Elsewhere:
    """A rule that gets its tensors on `device`, since it may hold others there."""

    def __init__(self, rule: Any, device: torch.device, scores: Sequence[torch.Tensor]) -> None:
        self._rule, self._device, self._scores = rule, device, scores

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rule, name)

    def __call__(self, tokens: torch.Tensor, scores: Any, **options: Any) -> Any:
        # A criterion is given the scores of all the steps so far.
        if isinstance(scores, tuple):
            scores = tuple(each.to(self._device) for each in self._scores)
        result = self._rule(tokens.to(self._device), upload(scores, self._device), **options)
        return read(result) if isinstance(result, torch.Tensor) else result


def for_the_cpu(
    rule: Any, device: torch.device, users_device: torch.device, scores: Sequence[torch.Tensor]
) -> Any:
    """transformers' own rules move to the CPU, unless they call a model, which is on `device`."""
    if not type(rule).__module__.startswith("transformers.") or isinstance(rule, list):
        return _Elsewhere(rule, users_device, scores)
    if any(isinstance(value, torch.nn.Module) for value in vars(rule).values()):
        return _Elsewhere(rule, device, scores)
    moved = on_the_cpu(rule)
    if (allowed := getattr(rule, "_prefix_allowed_tokens_fn", None)) is not None:

        def allowed_on_the_cpu(row: int, tokens: torch.Tensor) -> Any:
            result = allowed(row, tokens.to(users_device))
            return read(result) if isinstance(result, torch.Tensor) else result

        moved._prefix_allowed_tokens_fn = allowed_on_the_cpu
    return moved


class Chosen:
    """Stands for the scores of tokens that a graph has chosen. The loop takes its `argmax`."""

    def __init__(self, tokens: torch.Tensor) -> None:
        if tokens.min() < 0:
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        self._tokens = tokens

    def argmax(self, *_: Any, **__: Any) -> torch.Tensor:
        return self._tokens

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Sequence[Any], kwargs: Any = None
    ) -> Any:
        return args[0].argmax() if function is torch.argmax else NotImplemented


class DrawingAsOn(TorchFunctionMode):
    """Makes the loop's samples follow the random state of an XLA device, not that of the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.multinomial and args and args[0].is_cpu:
            kwargs = {"generator": random_state.cpu_generator(self._device), **kwargs}
        return function(*args, **kwargs)
