"""Launches in the body of `torch_xla.experimental.scan`."""

from typing import Any

from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile.kernels import operators, traced
from torch_xla_triton.patching import Function, patch


@patch("torch_xla.experimental.scan", "value_and_grad_partitioned")
def rehearse_backward(trace_body: Function) -> Function:
    """scan always runs its body's backward pass on dummies, where a launch would raise.

    A body may lack a gradient until one is asked for.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with operators.ignoring_missing_gradients():
            return trace_body(*args, **kwargs)

    return wrapper


@patch("torch_xla.experimental.scan", "aot_function")
def refuse_writes_to_inputs(aot_function: Function) -> Function:
    """scan would mistake the new value of a written input for its body's first result."""

    def wrapper(body: Function, **options: Any) -> Any:
        def checked(*args: Any) -> Any:
            results = body(*args)
            for writer in filter(None, map(traced.writer_of, tree_leaves(args))):
                raise NotImplementedError(f"{writer} to an input of scan's body. Pass a clone().")
            return results

        return aot_function(checked, **options)

    return wrapper
