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
    # Like `inputs`, positions among the fingerprint's tensors.
    written: tuple[int, ...]
    # By whether each written tensor is fresh, and then the grid.
    launches: dict[Hashable, _Launch]


fingerprint = _C.make_fingerprint(
    compile_state=jit.compile_state,
    tensor_types=(torch.Tensor, torch.nn.Parameter),
    exact_types=(int, bool, str, type(None), tl.dtype),
    constexpr_type=tl.constexpr,
    is_base=storage.is_base,
    is_whole=geometry.is_whole,
)
repeat = _C.make_repeat(
    fingerprint=fingerprint,
    current_trial=functools.partial(getattr, launcher.this_thread, "trial"),
    needs_tritons_checks=jit.needs_tritons_checks,
    bind=arguments.bind,
    is_fresh=fresh.is_fresh,
    count=counters.adder("TritonLaunches"),
    overwrite=storage.overwrite,
    update=storage.update,
    viewed_tensor=storage.viewed_tensor,
    drop_old_value=storage.drop_old_value,
)


def remember(
    function: Any,
    key: Hashable,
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
        shortcut = shortcuts[key] = _Shortcut(kernel, written, {})
    are_fresh = (buffer not in plan.inputs for buffer in plan.outputs)
    shortcut.launches[*are_fresh, grid] = launch


def _apply_with_scalars(
    plan: Plan, scalars: Sequence[int], place: torch.device, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return plan.call([*inputs, launcher.scalar_input(plan, scalars, place)])
