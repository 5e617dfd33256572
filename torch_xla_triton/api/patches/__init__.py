"""Every process-wide patch. Each leaves the behaviour of other tensors as it was.

The module that a patch comes from says why it is needed.
"""

import functools
import sys

import torch
import torch.utils.checkpoint
import torch_xla
import torch_xla.amp
import torch_xla.experimental.scan
import torch_xla.utils.dlpack

from torch_xla_triton import dispatch
from torch_xla_triton.api import legacy
from torch_xla_triton.api.patches import (
    compiling,
    execution,
    operators,
    our_operations,
    randomness,
    ranks,
    settings,
    storing,
    written_for_cuda,
)
from torch_xla_triton.api.patches.wrapping import wrap, wrap_once_imported
from torch_xla_triton.compile.kernels import scan
from torch_xla_triton.device import (
    amp,
    autograd_threads,
    backward_thread,
    checkpointing,
    cuda_copies,
    dlpack,
    parameters,
    sharing,
)
from torch_xla_triton.dispatch import complex_numbers
from torch_xla_triton.integrations import accelerate
from torch_xla_triton.integrations.transformers.decoding import generate
from torch_xla_triton.runtime import cache, threads
from torch_xla_triton.tensors import addresses, known_values, layouts, storage
from torch_xla_triton.xla import counters, gil, graph_hashes, xlac


def install(on_host: bool) -> None:
    """An operator's last kernel is called first, so the order matters."""
    threads.guard_bindings()
    execution.install()
    _give_tensors_memory()
    compiling.install()
    _patch_torch_xla()
    ranks.install()
    our_operations.install()
    operators.install()
    _repair_training()
    randomness.install()
    _repair_complex_numbers()
    storing.install()
    _patch_libraries()
    _exchange_with_cuda_tensors(on_host)
    written_for_cuda.install()
    known_values.install()
    settings.install()
    if on_host:
        _make_room_for_the_interpreter()
    threads.guard_operators()


def _give_tensors_memory() -> None:
    storage.install()
    layouts.install()
    addresses.answer_for_tensors()
    wrap(torch.UntypedStorage, "data_ptr", addresses.answer_for_storages)
    dispatch.reroute("is_set_to", addresses.is_set_to)
    for name in xlac.SYNCS:
        wrap(xlac.BINDINGS, name, known_values.keep_across)
    for name in xlac.SWEEPS:
        wrap(xlac.BINDINGS, name, storage.settle_first)
    wrap(xlac.BINDINGS, xlac.REPLACE_VALUE, storage.derive_first)


def _patch_torch_xla() -> None:
    graph_hashes.install()
    for name in xlac.METRICS_READERS:
        wrap(xlac.BINDINGS, name, counters.report_first)

    cache.take_over_from_torch_xla()
    torch_xla.runtime.initialize_cache = cache.use_folder

    wrap(torch_xla.amp.autocast, "__init__", amp.autocast_on_any_device)
    wrap(torch_xla.experimental.scan, "value_and_grad_partitioned", scan.rehearse_backward)
    wrap(torch_xla.experimental.scan, "aot_function", scan.refuse_writes_to_inputs)
    sys.modules["torch_xla.experimental.triton"] = vars(torch_xla.experimental)["triton"] = legacy
    setattr(xlac.BINDINGS, xlac.REMOVED_GPU_CUSTOM_CALL, legacy.gpu_custom_call)
    setattr(xlac.BINDINGS, xlac.REGISTER_CUSTOM_CALL_TARGET, legacy.register_custom_call_target)
    wrap(xlac.BINDINGS, xlac.CUSTOM_CALL, legacy.route_legacy_targets)


def _repair_training() -> None:
    wrap(torch.nn.Module, "_apply", parameters.keep_identity)
    wrap(torch.autograd, "_engine_run_backward", autograd_threads.start_xla_first)
    wrap(torch.autograd, "_engine_run_backward", backward_thread.stay_in_this_thread)

    wrap(torch.utils.checkpoint, "detach_variable", checkpointing.hide_reentrant_inputs)
    wrap(torch.utils.checkpoint._CheckpointFrame, "__init__", checkpointing.hide_inputs)


def _repair_complex_numbers() -> None:
    """After the other repairs, since an operator's last kernel is called first."""
    complex_numbers.install()
    wrap(xlac.BINDINGS, xlac.READ_ALL, complex_numbers.read_in_pairs)


def _patch_libraries() -> None:
    mixin = "transformers.generation.utils", "GenerationMixin"
    wrap_once_imported(*mixin, "generate", generate.complete_the_arguments)
    accelerator = "accelerate.accelerator", "Accelerator"
    wrap_once_imported(*accelerator, "_get_named_parameters", accelerate.also_without_prefix)


def _exchange_with_cuda_tensors(on_host: bool) -> None:
    for name in ("to_dlpack", "from_dlpack", "from_xla_cuda_to_cuda"):
        setattr(torch_xla.utils.dlpack, name, getattr(dlpack, name))
    # For programs that imported the functions above before `init()`.
    xlac.BINDINGS._to_dlpack, xlac.BINDINGS._from_dlpack = dlpack.to_dlpack, dlpack.from_dlpack
    wrap(torch.Tensor, "__dlpack__", dlpack.export)
    wrap(torch.Tensor, "__dlpack_device__", dlpack.name_device)
    wrap(xlac.BINDINGS, "_xla_step_marker", sharing.meet_at_sync)
    # Only once torch starts CUDA, since every cast then passes through Python.
    torch.cuda._lazy_call(functools.partial(_copy_on_the_device, "cpu" if on_host else "cuda"))


def _copy_on_the_device(device_type: str) -> None:
    copies = cuda_copies.Copies(device_type)
    dispatch.wrap("_to_copy", "XLA", copies.to_copy)
    dispatch.wrap("copy", "XLA", copies.copy)
    dispatch.register("copy_", "XLA", copies.copy_)


def _make_room_for_the_interpreter() -> None:
    for name in xlac.WAITERS_THAT_HOLD_THE_GIL:
        wrap(xlac.BINDINGS, name, gil.wait_without_the_gil)
    wrap(xlac.BINDINGS, xlac.END_OF_COLLECTIVES, gil.wait_first_in_a_process_group)
