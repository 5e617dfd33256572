"""Collectives, and the processes that take part in them."""

import torch_xla

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.compat import collectives, replication
from torch_xla_triton.xla import xlac


def install() -> None:
    wrap(torch_xla.core.xla_model, "set_replication", replication.only_if_launched)
    for name, position in xlac.IN_PLACE_COLLECTIVES.items():
        wrap(xlac.BINDINGS, name, collectives.commit_afterwards, position)
