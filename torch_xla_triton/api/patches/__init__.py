"""The patches that are not yet declared beside their code."""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.device import precision, serialization
from torch_xla_triton.runtime import threads
from torch_xla_triton.tensors import addresses, storage
from torch_xla_triton.xla import graph_hashes, xlac


def install(on_host: bool) -> None:
    threads.guard_bindings()
    addresses.answer_for_tensors()
    wrap(torch.UntypedStorage, "data_ptr", addresses.answer_for_storages)
    wrap(xlac.BINDINGS, "_clear_pending_irs", storage.settle_first)
    wrap(xlac.BINDINGS, xlac.REPLACE_VALUE, storage.derive_first)
    graph_hashes.install()
    for name, kind in graph_hashes.INCOMPLETE_NODES.items():
        wrap(xlac.BINDINGS, name, graph_hashes.hash_arguments, kind)
    wrap(torch.Tensor, "__deepcopy__", serialization.deep_copy)
    torch.Tensor.__copy__ = serialization.shallow_copy  # type: ignore[attr-defined]
    for name in ("_save", "_legacy_save"):
        wrap(torch.serialization, name, serialization.save_each_memory_once)
    wrap(xlac.BINDINGS, xlac.READ_ALL, serialization.read_with_their_memory)
    wrap(torch.Tensor, "_reduce_ex_internal", serialization.reduce_to_a_view)
    rebuild = "_rebuild_device_tensor_from_cpu_tensor"
    wrap(torch._utils, rebuild, serialization.rebuild_with_its_memory)
    wrap(torch.serialization, "_legacy_load", serialization.upload_again)
    serialization.accept_xla_locations()
    wrap(torch._utils, "_restore_device_fake_mode", serialization.move_to_destination)
    precision.take_over_from_torch_xla()
    setattr(xlac.BINDINGS, xlac.SET_PRECISION, precision.set_by_name)
    setattr(xlac.BINDINGS, xlac.GET_PRECISION, precision.name_in_force)
    _tensors.mark_deterministic_nodes(xlac.BINDINGS.__file__)
