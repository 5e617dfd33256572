"""The order of updates whose tensors share memory.

PyTorch updates one parameter after another, so each sees what the earlier ones wrote. A node reads
all its inputs first. Updates that overlap therefore go into nodes of their own, in order.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch

from torch_xla_triton.tensors import geometry

Tensors = Sequence[torch.Tensor]

_storage_of = torch._C._storage_id  # type: ignore[attr-defined]


def divide(written: Tensors, read: Tensors = ()) -> list[list[int]]:
    """The updates in each turn. Update i writes `written[i]`, and reads `read[i]`."""
    storages = set(map(_storage_of, written))
    if len(storages) == len(written) and storages.isdisjoint(map(_storage_of, read)):
        return [list(range(len(written)))]
    turns: list[list[int]] = []
    # By storage: the bytes that each earlier update uses, whether it writes them, and its turn.
    earlier: dict[int, list[tuple[range, bool, int]]] = defaultdict(list)
    for position, tensor in enumerate(written):
        used = [(tensor, True), *((other, False) for other in read[position : position + 1])]
        uses = [(earlier[_storage_of(each)], _bytes(each), writes) for each, writes in used]
        conflicts = (
            turn
            for others, own, writes in uses
            for other, other_writes, turn in others
            if (writes or other_writes) and own.start < other.stop and other.start < own.stop
        )
        turn = 1 + max(conflicts, default=-1)
        if turn == len(turns):
            turns.append([])
        turns[turn].append(position)
        for others, own, writes in uses:
            others.append((own, writes, turn))
    return turns


def _bytes(tensor: torch.Tensor) -> range:
    start = int(tensor.storage_offset())
    return range(start * tensor.itemsize, (start + geometry.span(tensor)) * tensor.itemsize)
