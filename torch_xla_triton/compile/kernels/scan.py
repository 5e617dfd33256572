"""Launches in the body of `torch_xla.experimental.scan`."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile.kernels import operators, traced


def rehearse_backward(trace_body: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step in which scan runs its body's backward on dummies, only to get its graph.

    A body may then lack a gradient until one is asked for.
    """

    @functools.wraps(trace_body)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with operators.ignoring_missing_gradients():
            return trace_body(*args, **kwargs)

    return wrapper


def refuse_writes_to_inputs(aot_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps scan's tracer. scan would mistake an input's new value for the body's first result."""

    @functools.wraps(aot_function)
    def wrapper(body: Callable[..., Any], **options: Any) -> Any:
        def checked(*args: Any) -> Any:
            results = body(*args)
            for writer in filter(None, map(traced.writer_of, tree_leaves(args))):
                raise NotImplementedError(f"{writer} to an input of scan's body. Pass a clone().")
            return results

        return aot_function(checked, **options)

    return wrapper
