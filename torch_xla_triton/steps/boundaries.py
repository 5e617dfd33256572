"""Lets a loop that never syncs run step by step. csrc/torch/boundaries.cc does the work.

Note [Step boundaries]

A training step ends when the next begins. After a backward pass, each operator compares Python's
stack with that of the pass. Once the program has jumped back, and weights have been written or an
optimizer has stepped, all that is pending runs. So whatever follows the update is in the step's
graph, and gradients that `zero_grad()` has freed are not among its results. A sync ends the step
first, and then nothing is left to do. So does a read of anything that the step computes.

Other loops are found in the pending graph, which is looked at whenever it has doubled. Their early
rounds run, as Note [Cuts] describes. Work that does not repeat runs when it reaches a bound.

All this happens only as an outermost operator begins, and never while other code holds the lock of
Note [Threads]. That is what keeps it out of a node, a recording or a scan's body.
"""

import functools
from typing import Any

import torch
import torch_xla

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, at_init, leave_uncompiled, patch
from torch_xla_triton.runtime import memory
from torch_xla_triton.tensors import positions, storage
from torch_xla_triton.xla import checks, random_state, xlac


@at_init()
def _install() -> None:
    """Without a sync, torch_xla's pending graph would grow with every step."""
    _tensors.install_boundaries(*map(leave_uncompiled, (_prepare_to_run, _begin_round)))


def _prepare_to_run() -> bool:
    """Whether a graph may run now."""
    # Dynamo would report the graph's error as its own, or suppress it and so lose a step.
    if torch._guards.CompileContext.try_get() is not None:
        return False
    # As at a sync, it must see other libraries' writes. See Note [Shared tensors].
    for device in {lender.device for lender in memory.lenders()}:
        memory.wait_for_stream(device)
    return xlac.may_execute()


def _begin_round() -> None:
    # Each pass of a gradient accumulation may become a graph, and these must all be the same.
    random_state.end_step(torch_xla.device())


@patch(torch.autograd, "_engine_run_backward")
def _watch_after_backward(run_backward: Function) -> Function:
    """A loop that never syncs would have no end to its steps."""

    @functools.wraps(run_backward)
    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        first: Any = outputs[0] if outputs else None
        is_nested = torch._C._current_graph_task_id() != -1
        # A compiler's pass over stand-ins must leave the pending step as it is.
        is_real = isinstance(first, torch.Tensor) and storage.is_lazy(first)
        if is_nested or not is_real or not xlac.may_execute():
            return run_backward(outputs, *args, **kwargs)
        checks.raise_failure(waits=False)  # The loop may neither sync nor read.
        _tensors.before_backward()
        gradients = run_backward(outputs, *args, **kwargs)
        _tensors.after_backward(first)
        return gradients

    return wrapper


@patch("torch_xla._dynamo.dynamo_bridge", "extract_compiled_graph_helper", "extract_graph_helper")
@patch("torch_xla.experimental.gradient_accumulation", "_gradient_accumulation")
@patch("torch_xla.experimental.scan", "_scan_impl_flat")
@patch("torch_xla.stablehlo", "_exported_program_to_stablehlo_bundle")
def _keep_whole(trace: Function) -> Function:
    """These lower what a function leaves pending, so none of that may run by itself meanwhile.

    Nor do they expect the input that a moving slice adds. Setting the mode also takes the lock.
    """
    return positions.mode(positions.Mode.FIXED)(trace)
