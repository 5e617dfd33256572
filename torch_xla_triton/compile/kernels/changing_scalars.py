"""A kernel's scalars that differ between calls of a compiled function.

Dynamo makes a number symbolic once it has seen two values. Such a number travels through the graph
as a CPU tensor, and reaches the kernel in device memory, as in Note [Launch sites].
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch._dynamo import variables
from triton.runtime import Autotuner

from torch_xla_triton.compile.kernels import formulas
from torch_xla_triton.kernel import parameters
from torch_xla_triton.launch import symbolic
from torch_xla_triton.launch.plan import scalar_operand

# What Triton sees in such a number's place. Triton would specialize on 1 or a multiple of 16.
_INT32_STAND_IN, _INT64_STAND_IN, _FLOAT_STAND_IN = 3, (1 << 32) + 3, 3.0

# While a captured call is launched: the tensor of each changing scalar, by its parameter's name.
current: contextvars.ContextVar[dict[str, torch.Tensor] | None] = contextvars.ContextVar(
    "changing_scalars", default=None
)
_with_pytorchs_defaults = torch._dynamo.config._make_closure_patcher(
    automatic_dynamic_shapes=True, specialize_float=False
)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Lets numbers be symbolic. Only our back ends can pack them on the CPU in every call."""
    token, restore = symbolic.allowed.set(True), _with_pytorchs_defaults()
    try:
        yield
    finally:
        restore()
        symbolic.allowed.reset(token)


def _reaches_only_the_kernel(kernel: Any, name: str) -> bool:
    """False if a heuristic, a hook or an autotuner's key would see the stand-in."""
    while isinstance(kernel, Autotuner):
        hooks = kernel.early_config_prune, kernel.perf_model, *(c.pre_hook for c in kernel.configs)
        if name in kernel.keys or any(hooks):
            return False
        kernel = kernel.fn
    return isinstance(kernel, triton.JITFunction) and any(
        parameter.name == name and not parameter.is_constexpr for parameter in kernel.params
    )


def stand_in(tx: Any, kernel: Any, name: str, variable: Any) -> int | float | None:
    """None unless Dynamo's `variable` is a number that can change with no new graph."""
    if not (symbolic.allowed.get() and isinstance(variable, variables.SymNodeVariable)):
        return None
    number = variable.sym_num
    if not isinstance(number, torch.SymInt | torch.SymFloat) or not _reaches_only_the_kernel(
        kernel, name
    ):
        return None
    # What follows from sizes needs no step on the CPU. See Note [Sized launches].
    if all(formulas.is_size(tx, symbol) for symbol in number.node.expr.free_symbols):
        return None
    if isinstance(number, torch.SymFloat):
        return _FLOAT_STAND_IN
    if -(1 << 31) <= number < 1 << 31:
        return _INT32_STAND_IN
    return _INT64_STAND_IN if number < 1 << 63 else None


def as_tensor(number: Any) -> torch.Tensor:
    """Uses an addition, since most other operations make Dynamo specialize on a float."""
    dtype = torch.float64 if isinstance(number, float | torch.SymFloat) else torch.int64
    return torch.zeros((), dtype=dtype, device="cpu") + number


@torch.library.custom_op("torch_xla_triton_live::pack_scalars", mutates_args=())
def pack(numbers: Sequence[torch.Tensor], types: str, device: torch.device) -> torch.Tensor:
    """The operand that holds `numbers`. `types` has Triton's name for each, with spaces between."""
    pairs = zip(types.split(), numbers, strict=True)
    return scalar_operand([parameters.scalar_bits(type, n.item()) for type, n in pairs], device)


@pack.register_fake
def _(numbers: Sequence[torch.Tensor], types: str, device: torch.device) -> torch.Tensor:
    return torch.empty(2 * len(numbers), dtype=torch.int32, device=device)
