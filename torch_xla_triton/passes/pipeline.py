"""The passes that every program goes through before XLA compiles it, in order."""

import traceback
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch_xla_triton import collecting
from torch_xla_triton.passes import (
    batching,
    captures,
    chunks,
    donation,
    early_results,
    late_fills,
    masks,
    precision,
    reports,
    scatter_indices,
    slice_writes,
)
from torch_xla_triton.xla import proto, tiling, xlac


class Pass(NamedTuple):
    name: str
    # Changes an HloModuleProto in place.
    apply: Callable[[Any], None]
    # The pass is skipped unless the serialized program has this text at least so many times.
    # Searching bytes is much faster than walking the instructions in Python.
    needs: str = ""
    at_least: int = 1
    # Whether it also runs under SPMD. A pass that replaces instructions would lose their shardings,
    # and one that pairs buffers could pair two that are sharded differently.
    takes_shardings: bool = False
    # Whether it runs only under SPMD.
    needs_shardings: bool = False


PASSES = [
    Pass("exact-products", precision.make_products_exact, needs="dot", takes_shardings=True),
    Pass("masks", masks.convert_through_bytes, needs="convert", takes_shardings=True),
    Pass(
        "scatter-indices",
        scatter_indices.narrow,
        needs="scatter",
        takes_shardings=True,
        needs_shardings=True,
    ),
    Pass("captures", captures.copy_to_shards, needs=tiling.TO_SHARDS, takes_shardings=True),
    Pass("slice-writes", slice_writes.write_in_place, needs="select"),
    Pass("donation", donation.pair_donors),
    Pass("batching", batching.batch_small_launches, batching.KERNEL_CALL, batching.MIN_LAUNCHES),
    Pass("chunks", chunks.keep_in_order, needs="dot"),
    Pass("late-fills", late_fills.fill_before_scatter, needs="scatter"),
    Pass("reports", reports.gather_checks, needs=xlac.CHECK, takes_shardings=True),
    Pass("early-results", early_results.send_losses),
]


@collecting.rarely()
def rewrite(program: bytes, skipped: Collection[str] = ()) -> Any:
    """Parses an HloModuleProto, and applies all passes but those named in `skipped`."""
    module = proto.Module.FromString(program)
    is_sharded = any(i.HasField("sharding") for c in module.computations for i in c.instructions)
    for each in PASSES:
        if each.name in skipped or (
            not each.takes_shardings if is_sharded else each.needs_shardings
        ):
            continue
        if each.needs and program.count(each.needs.encode()) < each.at_least:
            continue
        try:
            each.apply(module)
        except Exception as error:
            # Only the message gets through XLA to the user, so the traceback goes into it.
            raise RuntimeError(
                f"the pass '{each.name}' failed, which is a bug.\n{traceback.format_exc()}"
            ) from error
    return module
