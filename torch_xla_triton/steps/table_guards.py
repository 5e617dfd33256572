"""What a recording assumes of its launches' tables. See Note [Tables of pointers].

A recording has the tensors that its tables named built in. So it holds only while the tables from
before the step have the same contents, and while those tensors have the same addresses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla_triton.launch.tables.contents import Contents, words_of
from torch_xla_triton.tensors import addresses, storage
from torch_xla_triton.xla import graphs, xlac

# A `Place` of recording.py, with the tensor that is there now. None for one that the step has made.
Found = tuple[Any, torch.Tensor] | None


class TableGuards:
    def __init__(self) -> None:
        # Both by the identity of a place, which is the first item.
        self._contents: dict[Any, tuple[Any, bytes]] = {}
        self._addresses: dict[Any, tuple[Any, int]] = {}
        self._in_kept_tables: set[Any] = set()

    def add(
        self,
        contents: Contents,
        by_buffer: Callable[[torch.Tensor], Found],
        by_storage: Callable[[torch.Tensor], Found],
    ) -> None:
        kept: set[int] = set()
        for table in contents.read.values():
            for buffer in [] if table.memory is None else graphs.inputs_of([table.memory]):
                if found := by_buffer(buffer):
                    place, tensor = found
                    # The tensor's value may be known on the host, but the step may have written it.
                    old = tensor if _has_buffer(tensor, buffer) else buffer
                    self._contents[place.identity] = place, _bytes_of(old)
                    kept.update(table.starts.tolist())
        for start, named in contents.named.items():
            if found := by_storage(named.memory):
                place, tensor = found
                self._addresses[place.identity] = place, addresses.start_of_memory(tensor)
                if start in kept:
                    self._in_kept_tables.add(place.identity)

    def hold(self, given: Sequence[torch.Tensor]) -> bool:
        kinds = (self._addresses, addresses.start_of_memory), (self._contents, _bytes_of)
        for guards, ask in kinds:
            for place, expected in guards.values():
                if (tensor := place.find(given)) is None or ask(tensor) != expected:
                    return False
        return True

    def reconcile(self, earlier: "TableGuards") -> bool:
        """For two traces that gave the same graph. False if a later call would need a third.

        The tables that the step makes itself have then shown that they follow new tensors.
        """
        changed = _changed(self._addresses, earlier._addresses)
        is_rewritten = _changed(self._contents, earlier._contents)
        if is_rewritten or self._in_kept_tables.intersection(changed):
            return False
        for identity in changed:
            del self._addresses[identity]
        return True


def _changed(now: dict[Any, tuple[Any, Any]], before: dict[Any, tuple[Any, Any]]) -> list[Any]:
    return [key for key, (_, value) in now.items() if key in before and before[key][1] != value]


def _has_buffer(tensor: torch.Tensor, buffer: torch.Tensor) -> bool:
    value = storage.unwrap(tensor)
    return not xlac.are_pending([value])[0] and len({*graphs.buffer_handles([value, buffer])}) == 1


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return words_of(storage.wrap(storage.unwrap(tensor))).tobytes()
