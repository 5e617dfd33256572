"""Every process-wide patch. Each leaves the behaviour of other tensors as it was.

The module that a patch comes from says why it is needed.
"""

import functools

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches import (
    execution,
    operators,
    our_operations,
    randomness,
    settings,
    storing,
    written_for_cuda,
)
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.device import cuda_copies
from torch_xla_triton.dispatch import complex_numbers
from torch_xla_triton.runtime import threads
from torch_xla_triton.tensors import addresses, known_values, layouts, storage
from torch_xla_triton.xla import graph_hashes, xlac


def install(on_host: bool) -> None:
    """An operator's last kernel is called first, so the order matters."""
    threads.guard_bindings()
    execution.install()
    _give_tensors_memory()
    _patch_torch_xla()
    our_operations.install()
    operators.install()
    randomness.install()
    _repair_complex_numbers()
    storing.install()
    _exchange_with_cuda_tensors(on_host)
    written_for_cuda.install()
    known_values.install()
    settings.install()
    threads.guard_operators()


def _give_tensors_memory() -> None:
    storage.install()
    layouts.install()
    addresses.answer_for_tensors()
    wrap(torch.UntypedStorage, "data_ptr", addresses.answer_for_storages)
    dispatch.reroute("is_set_to", addresses.is_set_to)
    wrap(xlac.BINDINGS, "_clear_pending_irs", storage.settle_first)
    wrap(xlac.BINDINGS, xlac.REPLACE_VALUE, storage.derive_first)


def _patch_torch_xla() -> None:
    graph_hashes.install()


def _repair_complex_numbers() -> None:
    """After the other repairs, since an operator's last kernel is called first."""
    complex_numbers.install()
    wrap(xlac.BINDINGS, xlac.READ_ALL, complex_numbers.read_in_pairs)


def _exchange_with_cuda_tensors(on_host: bool) -> None:
    # Only once torch starts CUDA, since every cast then passes through Python.
    torch.cuda._lazy_call(functools.partial(_copy_on_the_device, "cpu" if on_host else "cuda"))


def _copy_on_the_device(device_type: str) -> None:
    copies = cuda_copies.Copies(device_type)
    dispatch.wrap("_to_copy", "XLA", copies.to_copy)
    dispatch.wrap("copy", "XLA", copies.copy)
    dispatch.register("copy_", "XLA", copies.copy_)
