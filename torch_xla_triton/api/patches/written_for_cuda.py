"""What code written for CUDA asks of PyTorch and Triton."""

from importlib.machinery import SourceFileLoader

import torch
from torch._dynamo.device_interface import CudaInterface
from torch.utils._python_dispatch import TorchDispatchMode

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.aten import wide_products
from torch_xla_triton.compile import fake_devices
from torch_xla_triton.cuda import cuda_queries, native_operators, tritons_cublas
from torch_xla_triton.cuda.as_cuda import importing, operators, running
from torch_xla_triton.dispatch import custom_ops, user_modes
from torch_xla_triton.launch import benchmarking


def install() -> None:
    for name, kernel in wide_products.KERNELS.items():
        dispatch.implement(name, kernel)
    for name, answer in cuda_queries.ANSWERS.items():
        wrap(torch.cuda, name, cuda_queries.answer_for_xla, answer)
    CudaInterface.current_stream = staticmethod(torch.cuda.current_stream)  # Dynamo's copy.
    wrap(torch.cuda.device, "__init__", cuda_queries.remember_xla_device)
    wrap(torch.cuda.device, "__enter__", cuda_queries.enter_xla_device)
    wrap(torch.cuda.device, "__exit__", cuda_queries.leave_xla_device)
    wrap(cuda_queries.COMPILED_GUARD, "create", cuda_queries.compile_without_guard)
    wrap(torch.library.Library, "impl", custom_ops.adapt_library_kernels)
    wrap(torch.library.Library, "impl", operators.also_for_xla)
    wrap(TorchDispatchMode, "__enter__", user_modes.repair_on_entry)
    for name, method in tritons_cublas.METHODS.items():
        wrap(tritons_cublas.HANDLE, name, tritons_cublas.multiply_on_xla, method)
    wrap(torch._ops, "_get_packet", native_operators.refuse_on_lookup)
    wrap(torch._subclasses.FakeTensor, "__new__", fake_devices.with_index)
    wrap(SourceFileLoader, "get_code", importing.rewrite_chosen_modules)
    running.catch_up_with_default_packages()
    for name in benchmarking.FUNCTIONS:
        for module in benchmarking.modules_that_have(name):
            wrap(module, name, benchmarking.time_xla_work)
