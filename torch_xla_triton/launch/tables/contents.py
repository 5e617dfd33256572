"""Reads a launch's tables, and finds the tensors that they name. See Note [Tables of pointers]."""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from torch_xla_triton import _tensors
from torch_xla_triton.kernel.address_sources import Source
from torch_xla_triton.kernel.signature import POINTER_BYTES, Leaf
from torch_xla_triton.launch.buffers import Named
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.tensors import addresses, geometry, layouts, storage
from torch_xla_triton.xla import counters, graphs, xlac
from torch_xla_triton.xla.arrays import dtype_problem

DOWNLOADS = "TritonTableDownloads"

# Where Linux and CUDA put memory. No size or stride is this large.
_TRUE_ADDRESSES = 1 << 44, 1 << 48
_NO_ADDRESS = (0, -1)

Listener = Callable[[Launch, "Contents"], None]
_listeners: list[Listener] = []


@contextlib.contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """For a trace that will run again, or in which an address may not mean what it says."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@dataclass(eq=False)
class Table:
    """A memory or an integer argument, as 64-bit words of which some may be addresses."""

    words: np.ndarray
    # None for an integer.
    memory: torch.Tensor | None
    # Which words are addresses, and the start of the memory that each one names.
    positions: np.ndarray = field(init=False)
    starts: np.ndarray = field(init=False)


class Contents:
    """Raises if an address in the launch's arguments names no tensor."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._kernel = launch, launch.kernel
        self._issued = _tensors.issued_addresses()
        # Everything that was read, by the start of its memory, or the argument if it is an integer.
        self.read: dict[int | Leaf, Table] = {}
        # The same, for those that hold an address.
        self.tables: dict[int | Leaf, Table] = {}
        # The arguments that lie in those.
        self.arguments: dict[Leaf, Table] = {}
        # By their starts, the memories that the kernel can reach through them.
        self.named: dict[int, Named] = {}
        self._memories: dict[int, torch.Tensor] = {}

        assert self._kernel.address_sources is not None
        sources, groups = self._kernel.address_sources
        numbers = {source.leaf: self._add(source) for source in sources}
        for group in groups:
            if self.arguments.keys().isdisjoint(group):
                for leaf in group:
                    self._refuse_any(leaf, numbers[leaf][~np.isin(numbers[leaf], _NO_ADDRESS)])
        self._check_writes()
        for dtype, leaf in {each.memory.dtype: each.leaf for each in self.named.values()}.items():
            if problem := dtype_problem(dtype):
                raise TypeError(self._kernel.describe(f"points to a tensor that {problem}.", leaf))
        for listener in _listeners[::-1]:
            listener(launch, self)

    def _add(self, source: Source) -> np.ndarray:
        """Returns the argument's own words. Its memory may have more, which are not checked."""
        leaf, kernel = source.leaf, self._kernel
        key: int | Leaf = leaf
        if not leaf.is_memory:
            own = np.array([self._launch.scalars[kernel.scalars.index(leaf)]], np.int64)
            table, is_pure = self._scan(key, own, None), source.has_only_addresses
        else:
            tensor = self._launch.tensors[kernel.memory.index(leaf)]
            if tensor is None or not tensor.numel():
                return np.zeros(0, np.int64)
            key = addresses.start_of_memory(tensor)
            table = self._read(key, storage.memory_of(tensor), leaf)
            own = _part_of(table.words, tensor)
            # A kernel may well ignore some columns of a wider table.
            is_pure = source.has_only_addresses and tensor.dim() <= 1

        self._check(leaf, own, table, is_pure)
        if table.positions.size:
            self.arguments[leaf] = table
            self._follow(key, source.writes, leaf)
        return own

    def _read(self, start: int, memory: torch.Tensor, leaf: Leaf) -> Table:
        if start in self.read:
            return self.read[start]
        if operator := layouts.unknown_since(memory):
            problem = f"comes from {operator}, whose result's strides on CUDA are not known here."
            raise NotImplementedError(
                self._kernel.describe(f"{problem} Pass its contiguous().", leaf)
            )
        try:
            words = words_of(memory)
        except RuntimeError as error:
            if graphs.REFUSED_EXECUTION not in str(error) and graphs.NO_VALUE not in str(error):
                raise
            raise NotImplementedError(
                self._kernel.describe(
                    "holds addresses that are computed on the device, inside a function that is"
                    " traced as one graph. Compute them on the CPU, or before the function.",
                    leaf,
                )
            ) from None
        return self._scan(start, words, memory)

    def _scan(self, key: int | Leaf, words: np.ndarray, memory: torch.Tensor | None) -> Table:
        table = self.read[key] = Table(words, memory)
        positions = np.flatnonzero(_within(words, self._issued))
        distinct, which = np.unique(words[positions], return_inverse=True)
        starts = self._starts_of(distinct.tolist())[which]
        table.positions, table.starts = positions[starts != 0], starts[starts != 0]
        return table

    def _starts_of(self, ascending: list[int]) -> np.ndarray:
        """The start of each address's memory, or 0. It asks once for all the pages of a pool."""
        starts, first = np.zeros(len(ascending), np.int64), 0
        while first < len(ascending):
            end = first + 1
            if (memory := _tensors.memory_at(ascending[first])) is not None:
                start = addresses.start_of_memory(memory)
                end = bisect.bisect_right(ascending, start + memory.nbytes, end)
                starts[first:end] = start
                self._memories[start] = memory
            first = end
        return starts

    def _follow(self, key: int | Leaf, writes: tuple[bool, ...], leaf: Leaf) -> None:
        table = self.tables[key] = self.read[key]
        for start in dict.fromkeys(table.starts.tolist()):
            memory = self._memories[start]
            if memory.device != self._launch.place:
                problem = f"points to a tensor on {memory.device}, not on {self._launch.place}."
                raise ValueError(self._kernel.describe(problem, leaf))
            was_written = start in self.named and self.named[start].is_written
            self.named[start] = Named(memory, writes[0] or was_written, leaf)
            if writes[1:] and memory.dtype in (torch.int64, torch.uint64, torch.uint8):
                inner = self._read(start, memory, leaf)
                self._check(leaf, inner.words, inner, is_pure=False)
                if inner.positions.size:
                    self._follow(start, writes[1:], leaf)

    def _check(self, leaf: Leaf, words: np.ndarray, table: Table, is_pure: bool) -> None:
        others = words[~np.isin(words, table.words[table.positions])]
        if (freed := others[_within(others, self._issued)]).size:
            raise ValueError(
                self._kernel.describe(
                    f"holds the address {freed[0]:#x}, which is in no live tensor: its tensor has"
                    " been freed, or it lies outside it. A table does not keep its tensors alive."
                    " Keep them until the launch, and set unused entries to 0.",
                    leaf,
                )
            )
        if is_pure:
            self._refuse_any(leaf, others[~np.isin(others, _NO_ADDRESS)])
        elif table.positions.size:
            self._refuse_any(leaf, others[_within(others, _TRUE_ADDRESSES)])

    def _refuse_any(self, leaf: Leaf, numbers: np.ndarray) -> None:
        if numbers.size:
            raise ValueError(
                self._kernel.describe(
                    f"holds {numbers[0]:#x}, which the kernel may use as a pointer, but which is in"
                    " no XLA tensor. Take addresses from the data_ptr() of XLA tensors, in Python,"
                    " and set unused entries to 0.",
                    leaf,
                )
            )

    def _check_writes(self) -> None:
        """The kernel gets a copy of each table, in which a write would be lost or go unseen."""
        kernel = self._kernel
        written = [(start, named.leaf) for start, named in self.named.items() if named.is_written]
        arguments = zip(kernel.memory, self._launch.tensors, kernel.access.written, strict=True)
        written += [
            (addresses.start_of_memory(tensor), leaf)
            for leaf, tensor, is_written in arguments
            if is_written and tensor is not None
        ]
        for start, leaf in written:
            if start in self.tables:
                raise NotImplementedError(
                    kernel.describe(
                        "lets the kernel write to the memory of a table of pointers. Keep the"
                        " addresses in a tensor that it only reads.",
                        leaf,
                    )
                )


def words_of(memory: torch.Tensor) -> np.ndarray:
    """Its bytes as they would lie on CUDA, filled up to whole words."""
    value = _tensors.known_value(memory)
    if value is None and not xlac.may_execute():
        # The listener is told, and so need not fear that the trace will run on other values.
        with graphs.allowing_execution():
            value = _tensors.known_value(memory)
    if value is None:
        before, value = counters.downloads(), memory.cpu()
        for _ in range(counters.downloads() - before):
            counters.add(DOWNLOADS)
    data = value.permute(geometry.memory_order(memory)).reshape(-1).contiguous()
    words = np.zeros(-(-memory.nbytes // POINTER_BYTES), np.int64)
    words.view(np.uint8)[: memory.nbytes] = data.view(torch.uint8).numpy()
    return words


def _part_of(words: np.ndarray, tensor: torch.Tensor) -> np.ndarray:
    offset = int(tensor.storage_offset())
    if tensor.itemsize == POINTER_BYTES:
        strides = [stride * POINTER_BYTES for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(words[offset:], tensor.shape, strides).ravel()
    first, end = (n * tensor.itemsize for n in (offset, offset + geometry.span(tensor)))
    return words[-(-first // POINTER_BYTES) : end // POINTER_BYTES]


def _within(words: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
    return (bounds[0] <= words) & (words < bounds[1])
