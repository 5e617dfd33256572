"""Random operators, and the state that they draw from."""

from torch_xla_triton import dispatch
from torch_xla_triton.ops.random import operators


def install() -> None:
    for name, kernel in operators.kernels().items():
        dispatch.register(name, "XLA", kernel)
