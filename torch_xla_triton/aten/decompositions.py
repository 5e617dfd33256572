"""PyTorch's own definitions, for the operators that have no other kernel on XLA."""

import torch
from torch._decomp import _core_aten_decompositions_post_autograd

from torch_xla_triton.dispatch import Stage, kernels, registry

_KEYS_THAT_SERVE_XLA = ("XLA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


@registry.sweep(Stage.IMPLEMENT)
def _decompose_the_rest() -> None:
    """torch_xla has no kernel, and would cut the graph to run this on the CPU."""
    for operator, function in _core_aten_decompositions_post_autograd().items():
        if (
            isinstance(operator, torch._ops.OpOverload)
            and operator.namespace == "aten"
            and not (operator._schema.is_mutable or operator.is_view)
            and torch._C._dispatch_has_kernel(operator.name())
        ):
            name = operator.name().removeprefix("aten::")
            if not any(kernels.has_kernel(name, key) for key in _KEYS_THAT_SERVE_XLA):
                kernels.implement(name, function)
