"""Every process-wide patch. Each leaves the behaviour of other tensors as it was."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.amp
import torch_xla.experimental.scan
import triton
from torch.jit._builtins import _register_builtin
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.api import legacy
from torch_xla_triton.compat import amp, collectives, gil
from torch_xla_triton.launch import autotune, driver, intercept
from torch_xla_triton.launch.launcher import Launcher
from torch_xla_triton.runtime import cache
from torch_xla_triton.tensors import copies, fresh
from torch_xla_triton.tensors.stand_in import StandIn
from torch_xla_triton.tracing import custom_ops, dynamo, graph_inputs, launches, mutating_ops, scan
from torch_xla_triton.xla import counters, xlac

Function = Callable[..., Any]


def install(on_host: bool) -> None:
    _patch_triton()
    _patch_torch()
    _patch_torch_xla()
    if on_host:
        _make_room_for_the_interpreter()


def _wrap(owner: Any, name: str, wrapper: Function, *extra: Any) -> None:
    """Replaces `owner.name` with `wrapper(owner.name, *extra)`."""
    setattr(owner, name, dynamo.leave_uncompiled(wrapper(getattr(owner, name), *extra)))


def _wrap_builtin(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    dynamo.leave_uncompiled(StandIn.hand_over)
    setattr(owner, name, StandIn(original, dynamo.leave_uncompiled(wrapper(original))))


def _patch_triton() -> None:
    triton.runtime.driver.set_active(driver.Driver())
    launcher = Launcher(triton.JITFunction.run, launches.trace)
    _wrap(triton.JITFunction, "run", intercept.jit_run, launcher)
    _wrap(triton.JITFunction, "__getitem__", intercept.jit_getitem, launcher)
    _wrap(CompiledKernel, "run", intercept.compiled_run, launcher)
    _wrap(Autotuner, "_bench", autotune.try_on_private_copies)
    _wrap(Autotuner, "check_disk_cache", autotune.store_only_real_times)
    _wrap(Autotuner, "prune_configs", autotune.store_with_compiled_graphs)


def _patch_torch() -> None:
    functions = {
        **dict.fromkeys(("empty", "empty_like"), fresh.tag_result),
        **dict.fromkeys(("flatten", "ravel", "reshape"), copies.copy_unless_viewable),
    }
    for name, wrapper in functions.items():
        _wrap_builtin(torch, name, wrapper)
        _register_builtin(getattr(torch, name), f"aten::{name}")  # For TorchScript.
    _wrap_builtin(torch.Tensor, "new_empty", fresh.tag_result)
    for name in ("flatten", "ravel", "reshape", "reshape_as"):
        _wrap_builtin(torch.Tensor, name, copies.copy_unless_viewable)
    _wrap_builtin(torch.Tensor, "contiguous", copies.copy_unless_contiguous)
    _wrap_builtin(torch.Tensor, "is_contiguous", copies.answer_as_on_cuda)

    custom_ops.adapt_existing_operators()
    _wrap(torch.library.CustomOpDef, "register_kernel", custom_ops.adapt_new_operators)
    for form, body in mutating_ops.FUNCTIONAL_FORMS.items():
        _wrap(form, "__call__", mutating_ops.mutate_copies, body)

    _wrap(dynamo.BUILDER, "_wrap", dynamo.recognize_kernels)
    _wrap(dynamo.WRAP_TRITON, "call_triton_kernel", dynamo.launch_on_tracers_tensors)
    _wrap(TensorDescriptor, "__post_init__", dynamo.check_descriptor_at_launch)
    _wrap(graph_inputs.GRAPH, "call_user_compiler", graph_inputs.check_written_inputs)


def _patch_torch_xla() -> None:
    for name in xlac.METRICS_READERS:
        _wrap(xlac.BINDINGS, name, counters.report_first)
    for name, position in xlac.IN_PLACE_COLLECTIVES.items():
        _wrap(xlac.BINDINGS, name, collectives.commit_afterwards, position)

    cache.take_over_from_torch_xla()
    torch_xla.runtime.initialize_cache = cache.use_folder

    _wrap(torch_xla.amp.autocast, "__init__", amp.autocast_on_any_device)
    _wrap(torch_xla.experimental.scan, "value_and_grad_partitioned", scan.rehearse_backward)
    _wrap(torch_xla.experimental.scan, "aot_function", scan.refuse_writes_to_inputs)
    sys.modules["torch_xla.experimental.triton"] = vars(torch_xla.experimental)["triton"] = legacy
    setattr(xlac.BINDINGS, xlac.REMOVED_GPU_CUSTOM_CALL, legacy.gpu_custom_call)
    setattr(xlac.BINDINGS, xlac.REGISTER_CUSTOM_CALL_TARGET, legacy.register_custom_call_target)
    _wrap(xlac.BINDINGS, xlac.CUSTOM_CALL, legacy.route_legacy_targets)


def _make_room_for_the_interpreter() -> None:
    for name in xlac.WAITERS_THAT_HOLD_THE_GIL:
        _wrap(xlac.BINDINGS, name, gil.wait_without_the_gil)
    _wrap(xlac.BINDINGS, xlac.END_OF_COLLECTIVES, gil.wait_first_in_a_process_group)
