"""Makes PyTorch's settings and autocast govern XLA tensors."""

import sys

import torch
import torch_xla
import torch_xla.amp

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.compat import autocast, cuda_autocast, grad_scaler, graph_hashes
from torch_xla_triton.tracing import dispatch
from torch_xla_triton.xla import xlac


def install() -> None:
    wrap(xlac.BINDINGS, xlac.SET_PRECISION, graph_hashes.follow_precision)

    for name in autocast.NOT_CAST:
        dispatch.register(name, autocast.KEY, torch.library.fallthrough_kernel)
    for name, kernel in autocast.missing_kernels().items():
        dispatch.register(name, autocast.KEY, kernel)
    wrap(torch.autocast, "__init__", cuda_autocast.without_cuda)
    wrap(torch.autocast, "__enter__", cuda_autocast.enter_for_xla_too)
    wrap(torch.autocast, "__exit__", cuda_autocast.exit_for_xla_too)
    dispatch.implement("_amp_update_scale", graph_hashes.update_loss_scale)
    vars(torch_xla.amp)["GradScaler"] = grad_scaler.GradScaler
    sys.modules["torch_xla.amp.grad_scaler"] = grad_scaler
