"""Repeats a launch that was seen before, without Triton's binder or our own analysis.

It takes only the plainest launches: whole tensors that share no memory, and simple values. Those
are compared exactly, so nothing of Triton's specialization is guessed here. This module fills the
tables, and csrc/python/shortcut.cc reads them.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from torch_xla_triton import _C
from torch_xla_triton.hlo import counters
from torch_xla_triton.kernel import arguments, jit
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.launch import launcher
from torch_xla_triton.launch.plan import Plan
from torch_xla_triton.tensors import fresh, geometry, storage

# The attribute of a jit function that has its shortcuts, by fingerprint.
TABLE = "_xla_shortcuts"
_MAX_SHORTCUTS = 1024


class _Launch(NamedTuple):
    # The launch may be repeated for as long as its site has this plan for the kernel.
    current_plans: dict[Kernel, Plan]
    plan: Plan
    inputs: tuple[int, ...]
    apply: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class _Shortcut(NamedTuple):
    kernel: Kernel
    compiled: Any
    # Like `inputs`, positions among the fingerprint's tensors.
    written: tuple[int, ...]
    # By whether each written tensor is fresh, and then the grid.
    launches: dict[Hashable, _Launch]


def _call_grid(function: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    return grid(arguments.bind(function, args, kwargs))


fingerprint, repeat = _C.make_shortcut(
    settings=jit.COMPILE_SETTINGS,
    tensor_type=torch.Tensor,
    parameter_type=torch.nn.Parameter,
    constexpr_type=tl.constexpr,
    dtype_type=tl.dtype,
    is_base=storage.is_base,
    is_whole=geometry.is_whole,
    table=TABLE,
    dynamo_hook=get_eval_frame_callback,
    checked_attributes=jit.CHECKED_ATTRIBUTES,
    needs_checks=jit.needs_tritons_checks,
    this_thread=launcher.this_thread,
    call_grid=_call_grid,
    is_fresh=fresh.is_fresh,
    count=counters.adder("TritonLaunches"),
    overwrite=storage.overwrite,
    update=storage.update,
    drop_old_value=storage.drop_old_value,
)


def remember(
    function: Any,
    key: bytes,
    tensors: Sequence[torch.Tensor],
    launched: launcher.Launched,
) -> None:
    """Lets `repeat` make the next launch that has this fingerprint and grid."""
    kernel, grid, scalars, site, plan, memory = launched
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    if not plan.outputs or not all(id(tensor) in positions for tensor in memory.tensors):
        return
    inputs = tuple(positions[id(memory.tensors[buffer])] for buffer in plan.inputs)
    written = tuple(positions[id(memory.tensors[buffer])] for buffer in plan.outputs)
    if plan.runtime_scalars:
        apply = functools.partial(_apply_with_scalars, plan, scalars, memory.tensors[0].device)
        launch = _Launch(site.plans, plan, inputs, apply)
    else:
        launch = _Launch(site.plans, plan, inputs or written[:1], plan.call.apply)

    shortcuts = function.__dict__.setdefault(TABLE, {})
    if len(shortcuts) >= _MAX_SHORTCUTS:
        shortcuts.clear()
    shortcut = shortcuts.get(key)
    if shortcut is None or shortcut.kernel is not kernel:
        shortcut = shortcuts[key] = _Shortcut(kernel, kernel.compiled, written, {})
    are_fresh = (buffer not in plan.inputs for buffer in plan.outputs)
    shortcut.launches[*are_fresh, grid] = launch


def _apply_with_scalars(
    plan: Plan, scalars: Sequence[int], place: torch.device, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return plan.call([*inputs, launcher.scalar_input(plan, scalars, place)])
