"""Lets `torch_xla.experimental.scan` take a body that has no gradient, until one is asked for."""

import functools
from collections.abc import Callable
from typing import Any

from torch_xla_triton.hlo import operators


def rehearse_backward(trace_body: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step in which scan runs its body's backward on dummies, only to get its graph."""

    @functools.wraps(trace_body)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with operators.ignoring_missing_gradients():
            return trace_body(*args, **kwargs)

    return wrapper
