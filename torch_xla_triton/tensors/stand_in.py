"""A replacement for one of PyTorch's built-in functions that passes for the original.

Tracers, modes and tensor subclasses know these functions by identity or keep them in tables, some
of which were filled before `init()`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

Function = Callable[..., Any]


class StandIn:
    __name__: str
    __wrapped__: Function

    def __init__(self, original: Function, replacement: Function) -> None:
        functools.update_wrapper(self, original)
        self._replacement = replacement
        self._is_method = isinstance(original, types.MethodDescriptorType)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The last item lets a mode be noticed when there is no positional argument.
        if has_torch_function(args or (None,)):
            return handle_torch_function(self, (*args, *kwargs.values()), *args, **kwargs)
        return self._replacement(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_bound = instance is not None and self._is_method
        return types.MethodType(self, instance) if is_bound else self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (getattr, (torch.Tensor, self.__name__)) if self._is_method else self.__name__
