"""Adds one launch of a compiled kernel to the graph."""

import atexit
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch_xla

from torch_xla_triton.hlo import counters, operators, xlac
from torch_xla_triton.kernel import arguments, parameters
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.kernel.signature import Leaf
from torch_xla_triton.launch import device, plan, sites, strides
from torch_xla_triton.launch.memory import Memory
from torch_xla_triton.launch.traced_memory import TracedMemory
from torch_xla_triton.tensors import storage


class Launched(NamedTuple):
    kernel: Kernel
    # With as many sizes as it was given.
    grid: tuple[int, ...]
    scalars: tuple[int, ...]
    site: sites.Site
    plan: plan.Plan
    memory: Memory


class Trial:
    """While set in `this_thread`, launches of `function` are timed or checked, and not traced."""

    def __init__(self, function: Any, timed: bool) -> None:
        self.function = function
        self.timed = timed
        self.milliseconds = 0.0


class _ThreadState(threading.local):
    trial: Trial | None = None


this_thread = _ThreadState()

# Results that nothing else refers to, of kernels that only print or assert.
_effects: list[torch.Tensor] = []
_effects_lock = threading.Lock()


def launch(kernel: Kernel, grid: Any, values: Sequence[Any]) -> Launched | None:
    """`values` has every argument of the kernel, in order. None if no plan was kept."""
    if len(values) != kernel.argument_count:
        raise TypeError(
            kernel.describe(
                f"takes {kernel.argument_count} arguments with its constexprs, not {len(values)}."
            )
        )
    device.check_resources(kernel)
    sizes = normalize_grid(kernel, grid)
    tensors = [_tensor(kernel, leaf, leaf.pick(values)) for leaf in kernel.memory]
    place = _device(kernel, tensors)
    scalars = tuple(_scalar(kernel, leaf, leaf.pick(values)) for leaf in kernel.scalars)
    trial = this_thread.trial
    if trial is not None and trial.function is not kernel.function:
        trial = None
    if 0 in sizes or (trial is not None and not trial.timed):
        return None

    is_traced = any(tensor is not None and storage.is_traced(tensor) for tensor in tensors)
    memory = (TracedMemory if is_traced else Memory)(kernel, tensors)
    if not memory.has_written and not kernel.access.has_effects:
        return None
    if memory.lost_strides:
        strides.warn_of_base_strides(kernel, values, tensors, memory.lost_strides)
    descriptors = tuple(
        parameters.DescriptorFields.of(leaf.pick(values))
        for leaf in kernel.memory
        if leaf.is_descriptor
    )
    shape = plan.Shape(sizes, memory.layout, descriptors)

    if trial is not None:
        timed = sites.constant_plan(kernel, shape, scalars)
        trial.milliseconds = (
            timed.as_trial()(_inputs(timed, memory, scalars, place))[-1].cpu().item()
        )
        return None
    if is_traced:
        if not memory.has_written:
            raise NotImplementedError(
                kernel.describe("writes nothing, so a compiled graph would drop it.")
            )
        traced = sites.constant_plan(kernel, shape, scalars)
        _apply(traced, memory, lambda inputs: operators.trace(traced.call, inputs), scalars, place)
        return None
    site = sites.site_of(kernel, shape, scalars)
    found = site.plan_for(kernel, scalars)
    _apply(found, memory, found.call, scalars, place)
    return Launched(kernel, sizes[: len(grid)], scalars, site, found, memory)


def normalize_grid(kernel: Kernel, grid: Any) -> device.Grid:
    try:
        x, y, z = (*map(operator.index, grid), *[1] * (3 - len(grid)))
    except (TypeError, ValueError):
        raise TypeError(
            kernel.describe(f"needs a grid of one to three integers, not {grid!r}.")
        ) from None
    device.check_grid(kernel, (x, y, z))
    return x, y, z


def _tensor(kernel: Kernel, leaf: Leaf, value: Any) -> torch.Tensor | None:
    tensor = arguments.tensor_in(value)
    if tensor is None and not (value is None or (type(value) is int and value == 0)):
        raise TypeError(
            kernel.describe(
                f"must be an XLA tensor, not {type(value).__name__}: XLA has no fixed addresses.",
                leaf,
            )
        )
    return tensor


def _device(kernel: Kernel, tensors: Sequence[torch.Tensor | None]) -> torch.device:
    place, owner = None, ""
    for leaf, tensor in zip(kernel.memory, tensors, strict=True):
        if tensor is None:
            continue
        if not storage.is_on_xla(tensor):
            raise ValueError(kernel.describe(f"is on {tensor.device}, not on an XLA device.", leaf))
        if place is None:
            place, owner = tensor.device, leaf.name
        elif tensor.device != place:
            raise ValueError(
                kernel.describe(f"is on {tensor.device}, but '{owner}' is on {place}.", leaf)
            )
    return place or torch_xla.device()


def _scalar(kernel: Kernel, leaf: Leaf, value: Any) -> int:
    try:
        return parameters.scalar_bits(leaf, value)
    except (TypeError, OverflowError) as error:
        raise type(error)(kernel.describe(f"is no {leaf.type}: {error}.", leaf)) from None


def scalar_input(found: plan.Plan, scalars: Sequence[int], place: torch.device) -> torch.Tensor:
    values = plan.scalar_operand([scalars[position] for position in found.runtime_scalars])
    return xlac.upload(values, place)


def _inputs(
    found: plan.Plan, memory: Memory, scalars: Sequence[int], place: torch.device
) -> list[torch.Tensor]:
    inputs = [memory.tensors[buffer] for buffer in found.inputs]
    if found.runtime_scalars:
        inputs.append(scalar_input(found, scalars, place))
    if inputs:
        return inputs
    if found.outputs:
        return [memory.tensors[found.outputs[0]]]
    return [torch.empty(1, dtype=torch.uint8, device=place)]


def _apply(
    found: plan.Plan,
    memory: Memory,
    call: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    scalars: Sequence[int],
    place: torch.device,
) -> None:
    counters.add("TritonLaunches")
    results = call(_inputs(found, memory, scalars, place))
    for buffer, result in zip(found.outputs, results, strict=False):
        memory.write_back(buffer, result)
    memory.finish()
    if not found.outputs:
        with _effects_lock:
            _forget_finished_effects()
            _effects.append(results[0])


def _forget_finished_effects() -> None:
    # A sync computes them all, so the oldest speaks for the rest.
    while _effects and not xlac.are_pending(_effects[:1])[0]:
        del _effects[0]


@atexit.register
def _finish_effects() -> None:
    _forget_finished_effects()
    for effect in _effects:
        xlac.compute([effect])
    xlac.wait_for_device()
