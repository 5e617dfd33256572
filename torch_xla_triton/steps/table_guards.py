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

    def add(
        self,
        contents: Contents,
        by_buffer: Callable[[torch.Tensor], Found],
        by_storage: Callable[[torch.Tensor], Found],
    ) -> None:
        memories = [table.memory for table in contents.read.values() if table.memory is not None]
        for buffer in graphs.inputs_of(memories) if memories else ():
            if found := by_buffer(buffer):
                place, tensor = found
                # The tensor's value may be known on the host, but the step may have written it.
                old = tensor if _has_buffer(tensor, buffer) else buffer
                self._contents[place.identity] = place, _bytes_of(old)
        for named in contents.named.values():
            if found := by_storage(named.memory):
                self._addresses[found[0].identity] = found[0], addresses.start_of_memory(found[1])

    def hold(self, given: Sequence[torch.Tensor]) -> bool:
        kinds = (self._addresses, addresses.start_of_memory), (self._contents, _bytes_of)
        for guards, ask in kinds:
            for place, expected in guards.values():
                if (tensor := place.find(given)) is None or ask(tensor) != expected:
                    return False
        return True

    def reconcile(self, earlier: "TableGuards") -> bool:
        """For two traces that gave the same graph. False if a later call would need a third.

        A step that makes its own tables has then shown that they follow the tensors that were new.
        """
        changed = _changed(self._addresses, earlier._addresses)
        if self._contents:
            return not (changed or _changed(self._contents, earlier._contents))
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
