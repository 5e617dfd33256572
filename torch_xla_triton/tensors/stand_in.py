"""A replacement for one of PyTorch's built-in functions that passes for the original.

Tracers, modes and tensor subclasses know these functions by identity or keep them in tables, some
of which were filled before `init()`.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_variadic

from torch_xla_triton import _C

Function = Callable[..., Any]


class StandIn:
    __name__: str
    __wrapped__: Function

    def __init__(self, original: Function, replacement: Function) -> None:
        functools.update_wrapper(self, original)
        self._call = _C.make_overridable(replacement, has_torch_function_variadic, self.hand_over)

    # A method would cost every call a Python frame.
    __call__: Any = property(operator.attrgetter("_call"))

    def hand_over(self, /, *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(self, (*args, *kwargs.values()), *args, **kwargs)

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
        return self.__name__


class _MethodStandIn(StandIn):
    """Only this has `__get__`. Dynamo looks for any attribute that has one in its owner's class."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (torch.Tensor, self.__name__)


def stand_in(original: Function, replacement: Function) -> StandIn:
    is_method = isinstance(original, types.MethodDescriptorType)
    return (_MethodStandIn if is_method else StandIn)(original, replacement)
