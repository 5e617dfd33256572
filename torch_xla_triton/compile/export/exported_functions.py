"""`torch.export` keeps the forward pass of an `autograd.Function`, and drops its backward pass.

Autograd then differentiates the forward pass itself, in which it does not see what kernels write.
The gradient would vanish in silence. So the results of a Function that runs more than PyTorch's own
operators pass through one of ours, whose gradient raises. Saved programs hold that operator.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import variables
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_xla_triton.patching import Function, patch

_OPERATOR = "torch_xla_triton::without_backward"
_PYTORCHS_OWN = ("aten", "prims", "higher_order")

_library = torch.library.Library("torch_xla_triton", "FRAGMENT")
_library.define("without_backward(Tensor result, Tensor[] inputs, str name) -> Tensor")
_library.impl("without_backward", lambda result, *_: result.clone(), "CompositeExplicitAutograd")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, tensors, ctx.name = inputs
    ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]


def _refuse(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    message = (
        f"{ctx.name} has no gradient in an exported program: torch.export drops its backward()."
        " Train the module that it was exported from."
    )
    missing = functools.partial(torch.ops.torch_xla_triton.missing_gradient, gradient)
    inputs = [missing(gradient.new_empty(size, dtype=dtype), message) for size, dtype in ctx.kinds]
    return None, inputs, None


torch.library.register_autograd(_OPERATOR, _refuse, setup_context=_remember, lib=_library)


def _has_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _runs_kernels(graph: torch.fx.Graph, since: int) -> bool:
    """Looks at the nodes after the first `since`. Any library's operator may launch a kernel."""
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - since):
        if isinstance(node.target, torch._ops.OperatorBase):
            if getattr(node.target, "namespace", "") not in _PYTORCHS_OWN:
                return True
        elif (getattr(node.target, "__module__", None) or "").startswith("torch_xla_triton"):
            return True
    return False


def _guarded(result: Any, arguments: Sequence[Any], name: str) -> Any:
    inputs = list(filter(_has_gradient, arguments))
    if not (inputs and _has_gradient(result) and result.is_xla):
        return result
    guarded = torch.ops.torch_xla_triton.without_backward(result, inputs, name)
    # After `mark_dirty`, the caller may go on with its own name for the tensor.
    return result.copy_(guarded) if any(result is input for input in inputs) else guarded


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    apply = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
    if (mode := get_proxy_mode()) is None:
        return apply(*args, **kwargs)
    since = len(mode.tracer.graph.nodes)
    results = apply(*args, **kwargs)
    if not _runs_kernels(mode.tracer.graph, since):
        return results
    guard = functools.partial(_guarded, arguments=args, name=function.__name__)
    return tuple(map(guard, results)) if isinstance(results, tuple) else guard(results)


@patch("torch.export._trace", "_export_to_aten_ir_make_fx")
def watch(trace: Function) -> Function:
    """Export drops the backward pass of an `autograd.Function`, so its gradient has to raise.

    `Function.apply` calls `_apply`, also if it was bound earlier.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(_SingleLevelFunction, "apply", classmethod(_apply)):
            return trace(*args, **kwargs)

    return wrapper


@patch(variables.AutogradFunctionVariable, "call_apply")
def watch_in_dynamo(call_apply: Function) -> Function:
    """With `strict=True`, Dynamo may inline a Function's forward pass before export traces it."""

    def wrapper(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        since = len(tx.output.graph.nodes)
        results = call_apply(self, tx, args, kwargs)
        if not (tx.output.export and _runs_kernels(tx.output.graph, since)):
            return results
        tensors = [arg for arg in args if isinstance(arg.realize(), variables.TensorVariable)]
        rest = variables.ListVariable(tensors), variables.ConstantVariable(self.fn_cls.__name__)

        def guard(result: Any) -> Any:
            if not isinstance(result.realize(), variables.TensorVariable):
                return result
            guarded = variables.TorchInGraphFunctionVariable(_guarded)
            return guarded.call_function(tx, [result, *rest], {})

        if isinstance(results, variables.TupleVariable):
            return variables.TupleVariable(list(map(guard, results.items)))
        return guard(results)

    return wrapper
