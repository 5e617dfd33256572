"""Launches, custom operators, `torch.compile` and `torch.export`."""

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.compile import backend, graph_inputs, graph_layouts
from torch_xla_triton.compile.export import exported_functions, saving
from torch_xla_triton.compile.kernels import dynamo, launches
from torch_xla_triton.dispatch import custom_ops, mutating_ops
from torch_xla_triton.launch import autotune, driver, intercept, transforms


def install() -> None:
    _patch_triton()
    _patch_torch()


def _patch_triton() -> None:
    triton.runtime.driver.set_active(driver.Driver())
    launcher = transforms.TransformingLauncher(triton.JITFunction.run, launches.trace)
    wrap(triton.JITFunction, "run", intercept.jit_run, launcher)
    wrap(triton.JITFunction, "__getitem__", intercept.jit_getitem, launcher)
    wrap(CompiledKernel, "run", intercept.compiled_run, launcher)
    wrap(Autotuner, "_bench", autotune.try_on_private_copies)
    wrap(Autotuner, "_bench", transforms.tune_on_one_example)
    wrap(Autotuner, "check_disk_cache", autotune.store_only_real_times)
    wrap(Autotuner, "prune_configs", autotune.store_with_compiled_graphs)


def _patch_torch() -> None:
    custom_ops.adapt_existing_operators()
    wrap(torch.library.CustomOpDef, "register_kernel", custom_ops.adapt_new_operators)
    for form, body in mutating_ops.FUNCTIONAL_FORMS.items():
        wrap(form, "__call__", mutating_ops.mutate_copies, body)

    wrap(dynamo.BUILDER, "_wrap", dynamo.recognize_kernels)
    wrap(dynamo.WRAP_TRITON, "call_triton_kernel", dynamo.launch_on_tracers_tensors)
    wrap(TensorDescriptor, "__post_init__", transforms.check_one_example)
    wrap(TensorDescriptor, "__post_init__", dynamo.check_descriptor_at_launch)
    wrap(torch._C, "_conv_determine_backend_memory_format", graph_layouts.convolve_as_cudnn)
    wrap(graph_inputs.GRAPH, "call_user_compiler", graph_inputs.keep_memory_whole)
    wrap(transforms.VMAP, "_vmap_increment_nesting", transforms.note_entry)
    wrap(saving.TRACER, "_override", saving.take_xla_constants)
    wrap(exported_functions.EXPORT, "_export_to_aten_ir_make_fx", exported_functions.watch)
    wrap(exported_functions.IN_DYNAMO, "call_apply", exported_functions.watch_in_dynamo)
    wrap(saving.ARCHIVE, "_is_tensor_subclass", saving.pickle_xla_tensors)
    wrap(saving.ARCHIVE, "_package_exported_programs", saving.open_triton_ops)
    split = "_split_decomp_table_to_cia_and_python_decomp"
    wrap(saving.DECOMPOSING, split, saving.never_keep_propagation)
    backend.register()
    wrap(torch._TorchCompileInductorWrapper, "__call__", backend.take_xla_graphs)
    for compiler in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        wrap(compiler, "__init__", backend.restore_dynamic_shapes)
