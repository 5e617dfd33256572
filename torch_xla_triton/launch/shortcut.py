"""Repeats a launch that was seen before, without Triton's binder or our own analysis.

It takes only plain launches: those of simple values and tensors. They are compared exactly, so
nothing of Triton's specialization is guessed here. This module fills the tables, and
csrc/torch/shortcut.cc reads them.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from torch_xla_triton import _tensors
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch import trials
from torch_xla_triton.launch.buffers import Buffers
from torch_xla_triton.launch.plan import Plan, scalar_operand
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.sites import Site
from torch_xla_triton.xla import counters, xlac

# A key that is equal for launches that differ only in their tensors' contents, and a tensor of each
# storage that they use.
Fingerprint = tuple[bytes, list[torch.Tensor]]

# The attribute of a jit function that has its shortcuts, by key.
TABLE = "_xla_shortcuts"
_MAX_SHORTCUTS = 1024


class _Variant(NamedTuple):
    # It may be repeated for as long as its site has this plan for the kernel.
    current_plans: dict[Kernel, Plan]
    plan: Plan
    # Positions among the fingerprint's tensors.
    inputs: tuple[int, ...]
    computation: Any
    type_names: tuple[str, ...]
    # Makes the last operand, if the plan has one for scalars.
    scalars: Callable[[], torch.Tensor] | None


class _Shortcut(NamedTuple):
    kernel: Kernel
    compiled: Any
    # Positions among the fingerprint's tensors.
    written: tuple[int, ...]
    # By whether each written tensor is fresh, and then the grid.
    variants: dict[Hashable, _Variant]


def _call_grid(function: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    return grid(arguments.bind(function, args, kwargs))


@torch.compiler.disable
def _repeat_outside_dynamo(*args: Any, **kwargs: Any) -> Any:
    return repeat(*args, **kwargs)


repeat: Callable[..., Any] = _tensors.make_shortcut(
    settings=jit.COMPILE_SETTINGS,
    tensor_type=torch.Tensor,
    parameter_type=torch.nn.Parameter,
    constexpr_type=tl.constexpr,
    dtype_type=tl.dtype,
    graph=xlac.lazy_graph,
    table=TABLE,
    dynamo_hook=get_eval_frame_callback,
    outside_dynamo=_repeat_outside_dynamo,
    checked_attributes=jit.CHECKED_ATTRIBUTES,
    needs_checks=jit.needs_tritons_checks,
    this_thread=trials.this_thread,
    call_grid=_call_grid,
    count=counters.adder("TritonLaunches"),
)


def forget(function: Any) -> None:
    getattr(function, TABLE, {}).clear()


def remember(
    function: Any,
    fingerprint: Fingerprint,
    grid_rank: int,
    launch: Launch,
    buffers: Buffers,
    site: Site,
    plan: Plan,
) -> None:
    """Lets `repeat` make the next launch that has this fingerprint and grid."""
    key, tensors = fingerprint
    storages = [tensor.untyped_storage() for tensor in tensors]
    if not all(tensor.untyped_storage() in storages for tensor in buffers.tensors):
        return  # One came as a bare address.
    positions = [storages.index(tensor.untyped_storage()) for tensor in buffers.tensors]
    inputs = tuple(positions[buffer] for buffer in plan.inputs)
    written = tuple(positions[buffer] for buffer in plan.outputs)
    scalars = None
    if words := plan.words(launch, buffers):
        scalars = functools.partial(scalar_operand, words, launch.place)
    elif not inputs:
        inputs = written[:1]  # The call's anchor.
    variant = _Variant(
        site.plans, plan, inputs, plan.call.computation, plan.call.type_names, scalars
    )

    shortcuts = function.__dict__.setdefault(TABLE, {})
    if len(shortcuts) >= _MAX_SHORTCUTS:
        shortcuts.clear()
    shortcut = shortcuts.get(key)
    if shortcut is None or shortcut.kernel is not launch.kernel:
        shortcut = shortcuts[key] = _Shortcut(launch.kernel, launch.kernel.compiled, written, {})
    are_fresh = (buffer not in plan.inputs for buffer in plan.outputs)
    shortcut.variants[*are_fresh, launch.grid[:grid_rank]] = variant
