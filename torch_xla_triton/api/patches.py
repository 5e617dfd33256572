"""Every process-wide patch. Each leaves the behaviour of other tensors as it was.

The module that a patch comes from says why it is needed.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

import torch
import torch.utils.checkpoint
import torch_xla
import torch_xla.amp
import torch_xla.experimental.scan
import torch_xla.utils.dlpack
import triton
from torch._dynamo.device_interface import CudaInterface
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.api import legacy
from torch_xla_triton.capture import backend, backward_thread
from torch_xla_triton.capture.decoding import generate
from torch_xla_triton.compat import (
    accumulation,
    amp,
    arithmetic,
    autocast,
    autograd_threads,
    checkpointing,
    collectives,
    compiled_names,
    complex_numbers,
    cuda_autocast,
    cuda_copies,
    cuda_queries,
    device_module,
    diagonals,
    dispatch_modes,
    dlpack,
    edge_cases,
    einsum,
    elu,
    extremes,
    fake_devices,
    fallbacks,
    flex_attention,
    float8,
    gelu,
    gil,
    grad_scaler,
    graph_hashes,
    indexing,
    native_operators,
    normalization,
    packed_sequences,
    parameters,
    promotion,
    ranges,
    reductions,
    replication,
    resampling,
    retyping,
    scalars,
    seeding,
    serialization,
    shared_buffers,
    sharing,
    slices,
    special_values,
    strided,
    svd,
    tritons_cublas,
    unbatched_loss,
    wide_products,
)
from torch_xla_triton.compat.as_cuda import importing, operators, running
from torch_xla_triton.launch import autotune, benchmarking, driver, intercept
from torch_xla_triton.ops import dropout
from torch_xla_triton.routing import (
    attention,
    clipping,
    cross_entropy,
    experts,
    max_pool,
    optimizers,
)
from torch_xla_triton.routing import dropout as dropout_routing
from torch_xla_triton.runtime import cache
from torch_xla_triton.tensors import addresses, known_values, layouts, storage
from torch_xla_triton.tracing import (
    custom_ops,
    dispatch,
    dynamo,
    graph_inputs,
    graph_layouts,
    launches,
    mutating_ops,
    nodes,
    saving,
    scan,
    transforms,
)
from torch_xla_triton.xla import counters, xlac

Function = Callable[..., Any]


def install(on_host: bool) -> None:
    _give_tensors_memory()
    _patch_triton()
    _patch_torch()
    _patch_torch_xla()
    _route_to_our_operations()
    _repair_operators()
    _repair_arithmetic()
    _repair_training()
    _repair_complex_numbers()
    _repair_serialization()
    _patch_libraries()
    _exchange_with_cuda_tensors(on_host)
    _serve_code_written_for_cuda()
    known_values.install()
    if on_host:
        _make_room_for_the_interpreter()
    else:
        seeding.choose_generator()


def _wrap(owner: Any, name: str, wrapper: Function, *extra: Any) -> None:
    """Replaces `owner.name` with `wrapper(owner.name, *extra)`."""
    setattr(owner, name, dynamo.leave_uncompiled(wrapper(getattr(owner, name), *extra)))


def _wrap_once_imported(module: str, owner: str, name: str, wrapper: Function) -> None:
    """For a library that may never be used. It is looked for whenever a model is put together."""
    is_done = False

    def check(*_: Any) -> None:
        nonlocal is_done
        if not is_done and (found := getattr(sys.modules.get(module), owner, None)):
            is_done = True
            if hasattr(found, name):
                _wrap(found, name, wrapper)

    check()
    register_module_module_registration_hook(check)


def _give_tensors_memory() -> None:
    storage.install()
    layouts.install()
    addresses.answer_for_tensors()
    _wrap(torch.UntypedStorage, "data_ptr", addresses.answer_for_storages)
    dispatch.reroute("is_set_to", addresses.is_set_to)
    for name in xlac.SYNCS:
        _wrap(xlac.BINDINGS, name, known_values.keep_across)
    for name in xlac.SWEEPS:
        _wrap(xlac.BINDINGS, name, storage.settle_first)
    _wrap(xlac.BINDINGS, xlac.REPLACE_VALUE, storage.derive_first)


def _patch_triton() -> None:
    triton.runtime.driver.set_active(driver.Driver())
    launcher = transforms.TransformingLauncher(triton.JITFunction.run, launches.trace)
    _wrap(triton.JITFunction, "run", intercept.jit_run, launcher)
    _wrap(triton.JITFunction, "__getitem__", intercept.jit_getitem, launcher)
    _wrap(CompiledKernel, "run", intercept.compiled_run, launcher)
    _wrap(Autotuner, "_bench", autotune.try_on_private_copies)
    _wrap(Autotuner, "_bench", transforms.tune_on_one_example)
    _wrap(Autotuner, "check_disk_cache", autotune.store_only_real_times)
    _wrap(Autotuner, "prune_configs", autotune.store_with_compiled_graphs)


def _patch_torch() -> None:
    custom_ops.adapt_existing_operators()
    _wrap(torch.library.CustomOpDef, "register_kernel", custom_ops.adapt_new_operators)
    for form, body in mutating_ops.FUNCTIONAL_FORMS.items():
        _wrap(form, "__call__", mutating_ops.mutate_copies, body)

    _wrap(dynamo.BUILDER, "_wrap", dynamo.recognize_kernels)
    _wrap(dynamo.WRAP_TRITON, "call_triton_kernel", dynamo.launch_on_tracers_tensors)
    _wrap(TensorDescriptor, "__post_init__", transforms.check_one_example)
    _wrap(TensorDescriptor, "__post_init__", dynamo.check_descriptor_at_launch)
    _wrap(torch._C, "_conv_determine_backend_memory_format", graph_layouts.convolve_as_cudnn)
    _wrap(graph_inputs.GRAPH, "call_user_compiler", graph_layouts.restore_order)
    _wrap(graph_inputs.GRAPH, "call_user_compiler", graph_inputs.keep_memory_whole)
    _wrap(transforms.VMAP, "_vmap_increment_nesting", transforms.note_entry)
    _wrap(saving.TRACER, "_override", saving.take_xla_constants)
    _wrap(saving.ARCHIVE, "_is_tensor_subclass", saving.pickle_xla_tensors)
    _wrap(saving.ARCHIVE, "_package_exported_programs", saving.open_triton_ops)
    split = "_split_decomp_table_to_cia_and_python_decomp"
    _wrap(saving.DECOMPOSING, split, saving.never_keep_propagation)
    torch._dynamo.register_backend(backend.xla_triton, backend.NAME)
    _wrap(torch._TorchCompileInductorWrapper, "__call__", backend.take_xla_graphs)
    for compiler in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        _wrap(compiler, "__init__", backend.restore_dynamic_shapes)


def _patch_torch_xla() -> None:
    graph_hashes.install()
    _wrap(xlac.BINDINGS, xlac.SET_PRECISION, graph_hashes.follow_precision)
    for name in xlac.METRICS_READERS:
        _wrap(xlac.BINDINGS, name, counters.report_first)
    for name, position in xlac.IN_PLACE_COLLECTIVES.items():
        _wrap(xlac.BINDINGS, name, collectives.commit_afterwards, position)
    for name in xlac.SYNCS:
        _wrap(xlac.BINDINGS, name, nodes.outside_tracing)

    cache.take_over_from_torch_xla()
    torch_xla.runtime.initialize_cache = cache.use_folder

    _wrap(torch_xla.amp.autocast, "__init__", amp.autocast_on_any_device)
    _wrap(torch_xla.experimental.scan, "value_and_grad_partitioned", scan.rehearse_backward)
    _wrap(torch_xla.experimental.scan, "aot_function", scan.refuse_writes_to_inputs)
    sys.modules["torch_xla.experimental.triton"] = vars(torch_xla.experimental)["triton"] = legacy
    setattr(xlac.BINDINGS, xlac.REMOVED_GPU_CUSTOM_CALL, legacy.gpu_custom_call)
    setattr(xlac.BINDINGS, xlac.REGISTER_CUSTOM_CALL_TARGET, legacy.register_custom_call_target)
    _wrap(xlac.BINDINGS, xlac.CUSTOM_CALL, legacy.route_legacy_targets)


def _route_to_our_operations() -> None:
    dispatch.reroute("scaled_dot_product_attention", attention.scaled_dot_product_attention)
    dispatch.reroute("cross_entropy_loss", cross_entropy.cross_entropy)
    dispatch.reroute("max_pool2d", max_pool.max_pool2d)
    dispatch.reroute("_grouped_mm", experts.grouped_mm)
    dispatch.reroute("dropout", dropout_routing.dropout)
    dispatch.register("native_dropout", "XLA", dropout.dropout_with_mask)
    dispatch.register("native_dropout_backward", "XLA", nodes.as_node(dropout.scale_kept))

    # torch.optim deletes the names of its modules.
    adam, adamw, sgd = (
        importlib.import_module(f"torch.optim.{n}") for n in ("adam", "adamw", "sgd")
    )
    for module in (adam, adamw):
        _wrap(module, "adam", optimizers.route_adam)
    _wrap(sgd, "sgd", optimizers.route_sgd)
    for module in (adam, sgd):
        _wrap(module, "_device_dtype_check_for_fused", optimizers.allow_fused)
    utils = torch.nn.utils
    _wrap(utils.clip_grad, "_get_total_norm", clipping.route_total_norm)
    _wrap(utils.clip_grad, "_clip_grads_with_norm_", clipping.route_clipping)
    utils.get_total_norm = utils.clip_grad._get_total_norm
    utils.clip_grads_with_norm_ = utils.clip_grad._clip_grads_with_norm_
    utils.clip_grad_norm_ = utils.clip_grad.clip_grad_norm_  # torch_xla has put its own there.


def _repair_operators() -> None:
    dispatch.wrap("slice_copy.Tensor", "Functionalize", slices.take)
    dispatch.wrap("slice_scatter", "Functionalize", slices.put)
    for name in ("diagonal_copy", "diagonal"):
        dispatch.implement(name, diagonals.take)
    dispatch.implement("diagonal_scatter", diagonals.put)
    dispatch.implement("as_strided_copy", strided.take)
    dispatch.implement("as_strided_scatter", strided.put)
    dispatch.wrap("as_strided_copy", "Functionalize", strided.take_from_memory)
    dispatch.wrap("as_strided_scatter", "Functionalize", strided.put_in_memory)
    dispatch.implement("view_copy.dtype", retyping.view_as_type)
    dispatch.wrap("einsum", "AutogradXLA", einsum.laid_out)
    dispatch.wrap("copy", "XLA", shared_buffers.copy)

    dispatch.wrap("full", "XLA", float8.create)
    dispatch.wrap("fill_.Scalar", "XLA", float8.fill)
    dispatch.wrap("constant_pad_nd", "XLA", float8.pad)
    for name, wrapper in indexing.WRAPPERS.items():
        dispatch.wrap(name, "XLA", wrapper)
    dispatch.implement("elu_backward", elu.backward)
    dispatch.reroute("selu", elu.scaled)
    dispatch.wrap("_pack_padded_sequence", "Functionalize", packed_sequences.pack)
    for name, wrapper in extremes.WRAPPERS.items():
        dispatch.wrap(name, "XLA", wrapper)
    for name in ("count_nonzero", "count_nonzero.dim_IntList"):
        dispatch.implement(name, reductions.count_nonzero)
    for name in reductions.OVER_DIMENSIONS:
        dispatch.wrap(name, "XLA", reductions.over_dimensions)
    dispatch.wrap("linalg_vector_norm", "XLA", reductions.vector_norm)
    for name in ("Scalar", "ScalarOpt_dim", "ScalarOpt_dtype", "ScalarOpt_dim_dtype"):
        dispatch.implement(f"norm.{name}", reductions.norm)
    dispatch.reroute("nll_loss", unbatched_loss.nll_loss)
    dispatch.reroute("pdist", reductions.pairwise_distances)
    _wrap(flex_attention.MODULE, "_validate_device", flex_attention.accept_xla)
    _wrap(flex_attention.OPERATORS, "create_fw_bw_graph", flex_attention.trace_on_fakes)
    flex_attention.keep_wrappers()
    dispatch.wrap("_linalg_svd", "XLA", svd.svd)
    for name, wrapper in edge_cases.WRAPPERS.items():
        dispatch.wrap(name, "XLA", wrapper)
    for name in edge_cases.PADS:
        dispatch.reroute(name, functools.partial(edge_cases.pad_or_crop, name))
    dispatch.wrap("gelu", "XLA", gelu.forward)
    dispatch.wrap("gelu_backward", "XLA", gelu.backward)
    for name in accumulation.OPERATORS:
        dispatch.wrap(name, "XLA", accumulation.in_float32)
    dispatch.wrap("convolution_backward_overrideable", "XLA", accumulation.convolution_backward)
    for name in ("index_put_", "_index_put_impl_"):
        dispatch.wrap(name, "XLA", accumulation.index_put)

    for name in ("native_batch_norm", "_native_batch_norm_legit"):
        dispatch.register(name, "XLA", normalization.batch_norm)
    dispatch.use_standard_gradient("native_layer_norm")
    dispatch.register("native_layer_norm", "XLA", normalization.layer_norm)
    dispatch.register("native_layer_norm_backward", "XLA", normalization.layer_norm_backward)
    for name in normalization.DECOMPOSED:
        dispatch.register(name, "XLA", normalization.decomposed(name))
    for name in (*resampling.DECOMPOSED, *accumulation.DECOMPOSED):
        dispatch.reroute(name, dispatch.decomposition(name))
    dispatch.reroute("_adaptive_avg_pool2d", resampling.adaptive_average)
    dispatch.reroute("adaptive_avg_pool2d", resampling.global_average)
    for rank in (2, 3):
        dispatch.reroute(f"avg_pool{rank}d", functools.partial(resampling.average, rank))
        dispatch.reroute(f"max_pool{rank}d", functools.partial(resampling.dilated_maximum, rank))
    dispatch.reroute("_weight_norm_interface", dispatch.decomposition("_weight_norm_interface"))
    dispatch.implement("_chunk_cat", dispatch.decomposition("_chunk_cat"))
    dispatch.register("lift_fresh_copy", "XLA", torch.clone)  # A compiled `torch.tensor(...)`.
    fallbacks.add_primitive_cast()
    dispatch.wrap("addmm", "XLA", fallbacks.scaled_addmm)
    for name, function in fallbacks.missing_kernels().items():
        dispatch.implement(name, function)


def _repair_arithmetic() -> None:
    for name in ("div.Tensor", "div.Tensor_mode"):
        dispatch.wrap(name, "XLA", arithmetic.divide)
    dispatch.implement("floor_divide", arithmetic.floor_divide)
    for overload in ("Scalar", "Tensor"):
        dispatch.implement(f"remainder.{overload}", arithmetic.remainder)
        dispatch.implement(f"__lshift__.{overload}", torch.bitwise_left_shift)
        dispatch.implement(f"__rshift__.{overload}", torch.bitwise_right_shift)
    for name in ("cumsum", "cumprod"):
        dispatch.wrap(name, "XLA", arithmetic.accumulate)
    dispatch.implement("trace", arithmetic.trace)
    dispatch.wrap("arange.start_step", "XLA", ranges.arange)
    dispatch.register("linspace", "XLA", ranges.linspace)
    dispatch.register("fft_fftfreq", "XLA", ranges.frequencies)
    for name in ("kaiser_window", "kaiser_window.periodic", "kaiser_window.beta"):
        dispatch.register(name, "XLA", ranges.kaiser_window)
    for name in special_values.DECOMPOSED:
        dispatch.implement(name, dispatch.decomposition(name))
    for name in ("sort", "sort.stable", "topk", "kthvalue"):
        dispatch.wrap(name, "XLA", special_values.in_order)
    for overload in ("Scalar", "Tensor_Scalar", "Tensor_Tensor"):
        dispatch.wrap(f"pow.{overload}", "XLA", arithmetic.power)
    dispatch.wrap("copy", "XLA", special_values.copy)
    promotion.install()
    scalars.install()


def _repair_training() -> None:
    _wrap(torch.nn.Module, "_apply", parameters.keep_identity)
    _wrap(torch_xla.core.xla_model, "set_replication", replication.only_if_launched)
    _wrap(torch.autograd, "_engine_run_backward", autograd_threads.start_xla_first)
    _wrap(torch.autograd, "_engine_run_backward", backward_thread.stay_in_this_thread)

    for name in autocast.NOT_CAST:
        dispatch.register(name, autocast.KEY, torch.library.fallthrough_kernel)
    for name, kernel in autocast.missing_kernels().items():
        dispatch.register(name, autocast.KEY, kernel)
    _wrap(torch.autocast, "__init__", cuda_autocast.without_cuda)
    _wrap(torch.autocast, "__enter__", cuda_autocast.enter_for_xla_too)
    _wrap(torch.autocast, "__exit__", cuda_autocast.exit_for_xla_too)
    dispatch.implement("_amp_update_scale", graph_hashes.update_loss_scale)
    vars(torch_xla.amp)["GradScaler"] = grad_scaler.GradScaler
    sys.modules["torch_xla.amp.grad_scaler"] = grad_scaler

    sys.modules["torch.xla"] = vars(torch)["xla"] = device_module
    _wrap(torch.random, "_seed_custom_device", seeding.seed_xla_too)
    seeding.accept_generators()
    dispatch.register("randperm", "XLA", seeding.permutation)
    for name in seeding.RANDOM_OPERATORS:
        dispatch.wrap(name, "XLA", seeding.draw)
    for name in xlac.SEED_USERS:
        _wrap(xlac.BINDINGS, name, seeding.seed_first)
    _wrap(torch.utils.checkpoint, "detach_variable", checkpointing.hide_reentrant_inputs)
    _wrap(torch.utils.checkpoint._CheckpointFrame, "__init__", checkpointing.hide_inputs)


def _repair_complex_numbers() -> None:
    """After the other repairs, since an operator's last kernel is called first."""
    complex_numbers.install()
    _wrap(xlac.BINDINGS, xlac.READ_ALL, complex_numbers.read_in_pairs)


def _repair_serialization() -> None:
    _wrap(torch.Tensor, "__deepcopy__", serialization.deep_copy)
    torch.Tensor.__copy__ = serialization.shallow_copy  # type: ignore[attr-defined]
    _wrap(torch.serialization, "_save", serialization.save_each_memory_once)
    _wrap(torch.Tensor, "_reduce_ex_internal", serialization.reduce_to_a_view)
    rebuild = "_rebuild_device_tensor_from_cpu_tensor"
    _wrap(torch._utils, rebuild, serialization.rebuild_with_its_memory)
    _wrap(torch.serialization, "_legacy_load", serialization.upload_again)
    serialization.accept_xla_locations()
    _wrap(torch._utils, "_restore_device_fake_mode", serialization.move_to_destination)


def _patch_libraries() -> None:
    mixin = "transformers.generation.utils", "GenerationMixin"
    _wrap_once_imported(*mixin, "generate", generate.complete_the_arguments)
    accelerator = "accelerate.accelerator", "Accelerator"
    _wrap_once_imported(*accelerator, "_get_named_parameters", compiled_names.also_without_prefix)


def _exchange_with_cuda_tensors(on_host: bool) -> None:
    for name in ("to_dlpack", "from_dlpack", "from_xla_cuda_to_cuda"):
        setattr(torch_xla.utils.dlpack, name, getattr(dlpack, name))
    # For programs that imported the functions above before `init()`.
    xlac.BINDINGS._to_dlpack, xlac.BINDINGS._from_dlpack = dlpack.to_dlpack, dlpack.from_dlpack
    _wrap(torch.Tensor, "__dlpack__", dlpack.export)
    _wrap(torch.Tensor, "__dlpack_device__", dlpack.name_device)
    _wrap(xlac.BINDINGS, "_xla_step_marker", sharing.meet_at_sync)
    # Only once torch starts CUDA, since every cast then passes through Python.
    torch.cuda._lazy_call(functools.partial(_copy_on_the_device, "cpu" if on_host else "cuda"))


def _copy_on_the_device(device_type: str) -> None:
    copies = cuda_copies.Copies(device_type)
    dispatch.wrap("_to_copy", "XLA", copies.to_copy)
    dispatch.wrap("copy", "XLA", copies.copy)
    dispatch.register("copy_", "XLA", copies.copy_)


def _serve_code_written_for_cuda() -> None:
    for name, kernel in wide_products.KERNELS.items():
        dispatch.implement(name, kernel)
    for name, answer in cuda_queries.ANSWERS.items():
        _wrap(torch.cuda, name, cuda_queries.answer_for_xla, answer)
    CudaInterface.current_stream = staticmethod(torch.cuda.current_stream)  # Dynamo's copy.
    _wrap(torch.cuda, "set_rng_state", cuda_queries.restore_xla_state)
    _wrap(torch.cuda.device, "__init__", cuda_queries.remember_xla_device)
    _wrap(torch.cuda.device, "__enter__", cuda_queries.enter_xla_device)
    _wrap(torch.cuda.device, "__exit__", cuda_queries.leave_xla_device)
    _wrap(cuda_queries.COMPILED_GUARD, "create", cuda_queries.compile_without_guard)
    _wrap(torch.library.Library, "impl", custom_ops.adapt_library_kernels)
    _wrap(torch.library.Library, "impl", operators.also_for_xla)
    _wrap(TorchDispatchMode, "__enter__", dispatch_modes.repair_on_entry)
    for name, method in tritons_cublas.METHODS.items():
        _wrap(tritons_cublas.HANDLE, name, tritons_cublas.multiply_on_xla, method)
    _wrap(torch._ops, "_get_packet", native_operators.refuse_on_lookup)
    _wrap(torch._subclasses.FakeTensor, "__new__", fake_devices.with_index)
    _wrap(SourceFileLoader, "get_code", importing.rewrite_chosen_modules)
    running.catch_up_with_default_packages()
    for name in benchmarking.FUNCTIONS:
        for module in benchmarking.modules_that_have(name):
            _wrap(module, name, benchmarking.time_xla_work)


def _make_room_for_the_interpreter() -> None:
    for name in xlac.WAITERS_THAT_HOLD_THE_GIL:
        _wrap(xlac.BINDINGS, name, gil.wait_without_the_gil)
    _wrap(xlac.BINDINGS, xlac.END_OF_COLLECTIVES, gil.wait_first_in_a_process_group)
