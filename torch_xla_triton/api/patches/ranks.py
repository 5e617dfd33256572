"""Collectives, and the processes that take part in them."""

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.distributed import _functional_collectives, distributed_c10d
from torch.distributed.rendezvous import _rendezvous_handlers

from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.device.ranks import ddp, functional, group, replication, world, xla_model
from torch_xla_triton.xla import replicas, xlac


def install() -> None:
    _count_all_ranks()
    _repair_xla_model()
    group.install()
    functional.install()
    wrap(_functional_collectives, "_maybe_wrap_tensor", functional.leave_unwrapped)
    _rendezvous_handlers["xla"] = world.rendezvous
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", ddp.refuse_options)


def _count_all_ranks() -> None:
    wrap(xm, "set_replication", replication.only_if_launched)
    # Below `world_size` and `global_ordinal`, which a program may have imported already.
    wrap(xlac.BINDINGS, replicas.COUNT, world.count_ranks)
    wrap(xr, "global_device_count", world.count_ranks)
    wrap(xlac.BINDINGS, replicas.OWN_NUMBER, world.answer_with_rank)
    wrap(xr, "local_ordinal", world.answer_with_local_rank)
    wrap(distributed_c10d, "_update_default_pg", world.count_again)


def _repair_xla_model() -> None:
    for name, position in xlac.IN_PLACE_COLLECTIVES.items():
        wrap(xlac.BINDINGS, name, xla_model.write_to_aliases, position)
    for name in replicas.COLLECTIVES:
        wrap(xlac.BINDINGS, name, xla_model.only_within_reach)
    for name in ("all_gather", "all_to_all", "collective_permute", "reduce_scatter"):
        wrap(xm, name, xla_model.keep_token_finite)
    wrap(xm, "collective_broadcast", xla_model.clear_before_broadcast)
