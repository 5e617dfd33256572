"""Copying, saving and loading tensors."""

import torch

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.compat import serialization


def install() -> None:
    wrap(torch.Tensor, "__deepcopy__", serialization.deep_copy)
    torch.Tensor.__copy__ = serialization.shallow_copy  # type: ignore[attr-defined]
    wrap(torch.serialization, "_save", serialization.save_each_memory_once)
    wrap(torch.Tensor, "_reduce_ex_internal", serialization.reduce_to_a_view)
    rebuild = "_rebuild_device_tensor_from_cpu_tensor"
    wrap(torch._utils, rebuild, serialization.rebuild_with_its_memory)
    wrap(torch.serialization, "_legacy_load", serialization.upload_again)
    serialization.accept_xla_locations()
    wrap(torch._utils, "_restore_device_fake_mode", serialization.move_to_destination)
