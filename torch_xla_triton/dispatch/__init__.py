"""The one registry of our changes to PyTorch's operators.

Note [Operators]

A call on XLA tensors passes through *layers*, at most one for each of the stages in stages.py,
before it reaches torch_xla's kernel. A layer is declared beside its code, and `init()` installs
them all in the order of the stages, whatever the order of imports:

    @override("cumsum cumprod", Stage.REPAIR, widen=True)
    def _accumulate(kernel, tensor, dim, dtype=None):
        "The first paragraph of the docstring is the cause, which `print_operator` shows."

Names are separated by spaces. "sum" is the default overload, and "sum.dim_IntList" another. The
keywords, such as `widen`, are ready-made layers, which rules.py lists.
"""

from torch_xla_triton.dispatch.assertions import asserts
from torch_xla_triton.dispatch.declaring import (
    declare,
    decompose,
    install_with,
    override,
    take_standard_gradient,
)
from torch_xla_triton.dispatch.kernels import as_in_a_new_thread, decomposition, find, has_kernel
from torch_xla_triton.dispatch.stages import Stage

__all__ = [
    "Stage",
    "as_in_a_new_thread",
    "asserts",
    "declare",
    "decompose",
    "decomposition",
    "find",
    "has_kernel",
    "install_with",
    "override",
    "take_standard_gradient",
]
