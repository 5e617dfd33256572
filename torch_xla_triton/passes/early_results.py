"""Sends a training step's loss to the host before its backward pass starts.

Note [Early results]

XLA hands over a graph's results when all of it has run. A loop that reads each loss would so take
turns: the host traces a step while the GPU idles, and then waits while the GPU runs it.

1. This pass finds the single floats among the results that need only the lesser part of the graph.
   A custom call sends them to the host, with the records of the checks that they follow from. See
   Note [Checks].
2. XLA may schedule that call last, since nothing needs it. So the constant 1 that most of the other
   work follows from, which is the gradient of the loss, is passed through the call.
3. The adapter answers a read from that message while the graph still runs. If a check has failed,
   here or in an earlier graph, it reads the buffer as ever. See csrc/pjrt/early_results.h.
"""

import graphlib
import math
import struct
from typing import Any

from torch_xla_triton.passes import reports
from torch_xla_triton.xla import proto
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.building import Body
from torch_xla_triton.xla.custom_call import TYPED_FFI

TARGET = "triton_send_early"
_COSTLY = frozenset(("dot", "convolution", "custom-call"))
# The call cuts XLA's CUDA graph in two, which less work than this after it would not repay.
LEAST_LATER_WORK = 16
_MOST_RESULTS = 4
# `kWords` in csrc/ffi/mailbox.h.
_MOST_WORDS = 512
_FLOATS = {element.number for dtype, element in ELEMENT_TYPES.items() if dtype.is_floating_point}
# By the field of a literal.
_ONES = {
    "f16s": struct.pack("<e", 1),
    "bf16s": struct.pack("<f", 1)[2:],
    "f32s": struct.pack("<f", 1),
    "f64s": struct.pack("<d", 1),
}


def positions(module: Any) -> list[int]:
    """Of the results that a program sends, in that order."""
    entry = proto.entry_of(module)
    call = next((each for each in entry.instructions if each.custom_call_target == TARGET), None)
    return [] if call is None else [*map(int, call.metadata.op_name.split())]


def send_losses(module: Any) -> None:
    entry = proto.entry_of(module)
    by_id = {each.id: each for each in entry.instructions}
    root = by_id[entry.root_id]
    results = [by_id[each] for each in root.operand_ids] if root.opcode == "tuple" else []
    if not any(map(_is_single_float, results)):
        return
    work = _Work(module, entry)
    chosen, earlier = [], 0
    for position, result in enumerate(results):
        needed = work.before[result.id]
        if needed and _is_single_float(result) and work.leaves_enough(earlier | needed):
            chosen.append(position)
            earlier |= needed
    sent = [results[position] for position in chosen[:_MOST_RESULTS]]
    ancestors = _ancestors(by_id, sent)
    records = _records(by_id, results[-1], ancestors) if reports.length_of(module) else []
    seeds = [each for each in entry.instructions if each.id not in ancestors and _is_one(each)]
    seed = max(seeds, key=lambda each: work.after[each.id].bit_count(), default=None)
    words = len(sent) + sum(each.shape.dimensions[0] for each in records)
    if not sent or seed is None or not work.after[seed.id] or words > _MOST_WORDS:
        return

    call = Body(proto.new_ids(module)).add(
        "custom-call",
        seed.shape,
        *(seed, *sent, *records),
        custom_call_target=TARGET,
        custom_call_api_version=TYPED_FFI,
        metadata={"op_type": TARGET, "op_name": " ".join(map(str, chosen[:_MOST_RESULTS]))},
    )
    for each in entry.instructions:
        if seed.id in each.operand_ids:
            each.operand_ids[:] = [call.id if own == seed.id else own for own in each.operand_ids]
    by_id[call.id] = call
    order = graphlib.TopologicalSorter({key: each.operand_ids for key, each in by_id.items()})
    proto.replace_instructions(entry, [by_id[key] for key in order.static_order()])


def _is_single_float(instruction: Any) -> bool:
    shape = instruction.shape
    return shape.element_type in _FLOATS and math.prod(shape.dimensions) == 1


def _is_one(instruction: Any) -> bool:
    if instruction.opcode != "constant":
        return False
    return any(getattr(instruction.literal, field) == one for field, one in _ONES.items())


def _ancestors(by_id: dict[int, Any], instructions: list[Any]) -> set[int]:
    """Their ids, and those of all that they follow from."""
    found = {each.id for each in instructions}
    for key, each in reversed(by_id.items()):
        if key in found:
            found.update(each.operand_ids)
    return found


def _records(by_id: dict[int, Any], report: Any, ancestors: set[int]) -> list[Any]:
    """Those parts of the report that come from `ancestors`."""
    parts = (by_id[each] for each in report.operand_ids)
    return [part for part in parts if not ancestors.isdisjoint([part.id, *part.operand_ids])]


class _Work:
    """A set of the entry's costly operators is a bit mask, and a call has a bit for each inside."""

    def __init__(self, module: Any, entry: Any) -> None:
        costs: dict[int, int] = {}

        def cost(instruction: Any) -> int:
            inside = sum(costs[each] for each in instruction.called_computation_ids)
            return inside + (instruction.opcode in _COSTLY)

        for computation in module.computations:  # Callees are listed before their callers.
            costs[computation.id] = sum(map(cost, computation.instructions))
        self._total = 0
        # What each instruction follows from, and what follows from it. Both include its own.
        self.before: dict[int, int] = {}
        self.after: dict[int, int] = {}
        for each in entry.instructions:
            bits = self.after[each.id] = ((1 << cost(each)) - 1) << self._total
            self._total += bits.bit_count()
            for operand in each.operand_ids:
                bits |= self.before[operand]
            self.before[each.id] = bits
        for each in reversed(entry.instructions):
            for operand in each.operand_ids:
                self.after[operand] |= self.after[each.id]

    def leaves_enough(self, earlier: int) -> bool:
        return self._total - earlier.bit_count() >= max(LEAST_LATER_WORK, self._total // 3)
