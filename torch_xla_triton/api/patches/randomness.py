"""Random operators, and the state that they draw from."""

import sys

import torch
import torch_xla.experimental.gradient_accumulation
import torch_xla.experimental.scan
from torch_xla._dynamo import dynamo_bridge

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.cuda import cuda_seeding
from torch_xla_triton.device import device_module, seeding
from torch_xla_triton.ops.random import operators
from torch_xla_triton.xla import xlac


def install() -> None:
    for name, kernel in operators.kernels().items():
        dispatch.register(name, "XLA", kernel)
    _patch_torch()
    _patch_torch_xla()


def _patch_torch() -> None:
    sys.modules["torch.xla"] = vars(torch)["xla"] = device_module
    seeding.accept_generators()
    wrap(torch.random, "fork_rng", seeding.fork_xla_too)
    for name, wrapper in cuda_seeding.WRAPPERS.items():
        wrap(torch.cuda.random, name, wrapper)
        setattr(torch.cuda, name, getattr(torch.cuda.random, name))


def _patch_torch_xla() -> None:
    setattr(xlac.BINDINGS, xlac.GET_SEED, seeding.get_state)
    setattr(xlac.BINDINGS, xlac.SET_SEED, seeding.set_state)
    setattr(xlac.BINDINGS, xlac.SEED_AS_TENSOR, seeding.state_as_tensor)
    wrap(xlac.BINDINGS, xlac.FIND_INPUTS, seeding.call_the_root_a_seed)
    wrap(xlac.BINDINGS, "_xla_step_marker", seeding.new_root_after)
    wrap(torch_xla.experimental.scan, "_scan_impl_flat", seeding.with_own_root)
    accumulation = torch_xla.experimental.gradient_accumulation
    wrap(accumulation, "_gradient_accumulation_impl", seeding.with_own_root)
    for name in ("extract_compiled_graph", "extract_graph_helper"):
        wrap(dynamo_bridge, name, seeding.without_drawing)
