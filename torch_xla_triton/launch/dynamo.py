"""Launches under torch.compile.

Dynamo records a launch as a higher-order operator. For XLA tensors that operator just makes the
launch again, on the tracer's tensors, so that our own analysis of writes and aliases applies.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch._higher_order_ops import triton_kernel_wrap

from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.kernel.compiled import Kernel

Function = Callable[..., Any]

HOPIFIER = triton_kernel_wrap.TritonHOPifier
OPERATOR_BODIES = {
    triton_kernel_wrap.TritonKernelWrapperMutation: triton_kernel_wrap.triton_kernel_wrapper_mutation_dense,
    triton_kernel_wrap.TritonKernelWrapperFunctional: triton_kernel_wrap.triton_kernel_wrapper_functional_dense,
}
_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def _has_xla_tensor(values: Any) -> bool:
    return any(tensor.is_xla for tensor in arguments.tensors_in(values))


def launch_directly(call: Function, body: Function) -> Function:
    @functools.wraps(call)
    def wrapper(self: Any, *args: Any, **fields: Any) -> Any:
        if _has_xla_tensor(fields.get("kwargs", {}).values()):
            return body(**fields)
        return call(self, *args, **fields)

    return wrapper


def settle_config_first(call_triton_kernel: Function) -> Function:
    """torch rebuilds autotuners, and loses their keys and results. It is given one config only."""

    @functools.wraps(call_triton_kernel)
    def wrapper(self: Any, variable: Any, args: Any, kwargs: dict[str, Any], tx: Any) -> Any:
        kernel = variable.kernel
        if tx is None:  # torch.library.wrap_triton, on the tracer's tensors
            if _has_xla_tensor((*args, *kwargs.values())):
                kernel[variable.grid](*args, **kwargs)
                return None
        elif _needs_settling(kernel, kwargs) and _has_xla_tensor(
            map(_traced_value, (*args, *kwargs.values()))
        ):
            settled = _settle(
                kernel, list(map(_example, args)), {k: _example(v) for k, v in kwargs.items()}
            )
            chosen = settled.configs[0].all_kwargs()
            kwargs = {name: value for name, value in kwargs.items() if name not in chosen}
            variable = type(variable)(settled, None, variable.grid)
        return call_triton_kernel(self, variable, args, kwargs, tx)

    return wrapper


def _needs_settling(kernel: Any, kwargs: dict[str, Any]) -> bool:
    is_plain = isinstance(kernel, triton.JITFunction) and "num_ctas" not in kwargs
    return not is_plain and not getattr(kernel, "_xla_is_settled", False)


def _traced_value(variable: Any) -> Any:
    if variable.is_python_constant():
        return variable.as_python_constant()
    try:
        proxy = variable.as_proxy()
    except NotImplementedError:
        return None
    return torch.utils._pytree.tree_map_only(
        torch.fx.Proxy, lambda p: p.node.meta["example_value"], proxy
    )


def _example(variable: Any) -> Any:
    # The autotuner's hooks may write to it.
    return arguments.map_tensors(torch.empty_like, _traced_value(variable))


def _settle(kernel: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A one-config autotuner that launches what `kernel` would."""
    bound: dict[str, Any] = {}

    def empty_grid(meta: dict[str, Any]) -> tuple[int]:
        bound.update(meta)
        return (0,)

    options = Kernel.of(kernel[empty_grid](*args, **kwargs)).options
    function = jit.innermost(kernel)
    chosen = {
        name: bound[name]
        for name in function.arg_names[len(args) :]
        if name not in kwargs
        or not (bound[name] is kwargs[name] or _has_xla_tensor([kwargs[name]]))
    }
    config = triton.Config(chosen, **{name: options[name] for name in _CONFIG_OPTIONS})
    settled = triton.autotune([config], key=[])(function)
    settled._xla_is_settled = True
    return settled
