"""Copying, saving and loading tensors."""

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.device import serialization
from torch_xla_triton.xla import xlac


def install() -> None:
    wrap(torch.Tensor, "__deepcopy__", serialization.deep_copy)
    torch.Tensor.__copy__ = serialization.shallow_copy  # type: ignore[attr-defined]
    for name in ("_save", "_legacy_save"):
        wrap(torch.serialization, name, serialization.save_each_memory_once)
    wrap(xlac.BINDINGS, xlac.READ_ALL, serialization.read_with_their_memory)
    for name in ("resolve_conj", "resolve_neg"):
        dispatch.reroute(name, serialization.copy_if_computed)
    wrap(torch.Tensor, "_reduce_ex_internal", serialization.reduce_to_a_view)
    rebuild = "_rebuild_device_tensor_from_cpu_tensor"
    wrap(torch._utils, rebuild, serialization.rebuild_with_its_memory)
    wrap(torch.serialization, "_legacy_load", serialization.upload_again)
    serialization.accept_xla_locations()
    wrap(torch._utils, "_restore_device_fake_mode", serialization.move_to_destination)
