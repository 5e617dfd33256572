"""Makes PyTorch's settings and autocast govern XLA tensors."""

import sys

import torch
import torch_xla
import torch_xla.amp
from torch._dynamo.output_graph import OutputGraph
from torch.utils import checkpoint

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.compile import mode_guards
from torch_xla_triton.cuda import cuda_autocast
from torch_xla_triton.device import grad_scaler, precision
from torch_xla_triton.dispatch import autocast
from torch_xla_triton.steps import executed
from torch_xla_triton.xla import graph_hashes, xlac


def install() -> None:
    """After every other patch of an operator, since it builds on their kernels."""
    precision.install()
    precision.take_over_from_torch_xla()
    setattr(xlac.BINDINGS, xlac.SET_PRECISION, precision.set_by_name)
    setattr(xlac.BINDINGS, xlac.GET_PRECISION, precision.name_in_force)
    _tensors.mark_deterministic_nodes(xlac.BINDINGS.__file__)
    wrap(OutputGraph, "call_user_compiler", mode_guards.guard_xla_graphs)
    wrap(OutputGraph, "call_user_compiler", executed.remember_inlined)

    autocast.install()
    autocast.stay_out_of(dispatch.overridden())
    wrap(torch.autocast, "__init__", cuda_autocast.without_checks)
    wrap(torch.autocast, "__enter__", cuda_autocast.enter_for_xla_too)
    wrap(torch.autocast, "__exit__", cuda_autocast.exit_for_xla_too)
    wrap(checkpoint, "_get_autocast_kwargs", cuda_autocast.recompute_in_the_same_region)
    cuda_autocast.extend_custom_fwd_in_all(torch.autograd.Function)
    dispatch.implement("_amp_update_scale", graph_hashes.update_loss_scale)
    vars(torch_xla.amp)["GradScaler"] = grad_scaler.GradScaler
    sys.modules["torch_xla.amp.grad_scaler"] = grad_scaler
