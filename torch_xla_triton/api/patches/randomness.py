"""Random operators, and the state that they draw from."""

import sys

import torch

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.compat import device_module, seeding
from torch_xla_triton.tracing import dispatch
from torch_xla_triton.xla import xlac


def install(on_host: bool) -> None:
    sys.modules["torch.xla"] = vars(torch)["xla"] = device_module
    wrap(torch.random, "_seed_custom_device", seeding.seed_xla_too)
    seeding.accept_generators()
    dispatch.register("randperm", "XLA", seeding.permutation)
    for name in seeding.RANDOM_OPERATORS:
        dispatch.wrap(name, "XLA", seeding.draw)
    for name in xlac.SEED_USERS:
        wrap(xlac.BINDINGS, name, seeding.seed_first)
    if not on_host:
        seeding.choose_generator()
