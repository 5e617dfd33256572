"""Each device's random state, and the key that it gives each draw.

Note [Random numbers]

A device's state is one 64-bit number on the host. A draw takes it as its *key*, and adds `STRIDE`
to it. The draw's values are a hash of the key and of each element's position. So they depend on the
seed and on the number of earlier draws, and not on where graphs are cut. torch_xla's own state is
not used: every sync changes it.

Keys must not be constants of a graph, or every step would compile. A graph has one parameter, its
*root*, which is the key of its first draw. Later draws add a multiple of `STRIDE` to that.
"""

import contextlib
import functools
import os
import secrets
import threading
from collections.abc import Iterator

import torch
import torch_xla
from torch_xla.core import xla_builder

from torch_xla_triton import _tensors
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.locking import exclusive

# SplitMix64's increment. It is odd, so a state comes back only after 2^64 draws.
STRIDE = 0x9E3779B97F4A7C15
_STATES = 1 << 64
_ENTROPY = secrets.randbits(64)


def signed(number: int) -> int:
    """The int64 with the same low 64 bits."""
    return (number + _STATES // 2) % _STATES - _STATES // 2


@functools.lru_cache(maxsize=4096)
def _addition(offset: int) -> object:
    builder = xla_builder.create_builder("key")
    root = xla_builder.mkparam(builder, 0, xla_builder.mkshape("s64", []))
    return (root + xlac.scalar(builder, signed(offset), "s64")).build("key")


class Stream:
    """A state, and the root from which the pending graph's keys follow."""

    def __init__(self, device: torch.device, state: int, root: torch.Tensor | None = None) -> None:
        self.device, self.state = device, state % _STATES
        self.initial_seed = self.state
        # Whether it was seeded, or restored to a state that `save` did not return under this root.
        self.was_seeded = False
        self.forget_root()
        self.root = root

    def forget_root(self) -> None:
        with exclusive:
            self.root, self._root_state = None, self.state
            # The number of draws since the root, and its maximum so far, as `restore` can lower it.
            self.count = self._furthest = 0
            self._saved_counts: dict[int, int] = {}

    def take(self, draws: int = 1) -> torch.Tensor:
        """The key of the first of that many draws."""
        with exclusive:
            if self.root is None:
                self.root = upload(self._root_state, self.device)
            key, earlier = self.root, self.count
            if earlier < self._furthest:
                # A checkpoint is redrawing. Without a barrier XLA would keep the first draw alive.
                [key] = xlac.behind_barrier([key])
            self.skip(draws)
            if earlier:
                [key] = xlac.apply_computation(_addition(earlier * STRIDE), ("s64",), [key])
            return key

    def skip(self, draws: int) -> int:
        """Advances by that many draws, and returns the state from before."""
        with exclusive:
            before, self.state = self.state, (self.state + draws * STRIDE) % _STATES
            self.count += draws
            self._furthest = max(self._furthest, self.count)
            return before

    def save(self) -> int:
        with exclusive:
            self._saved_counts[self.state] = self.count
            return self.state

    def restore(self, state: int) -> None:
        with exclusive:
            self.state = state % _STATES
            if self.state in self._saved_counts:
                self.count = self._saved_counts[self.state]
            else:
                self.forget_root()
                self.was_seeded = True

    def seed(self, seed: int) -> None:
        with exclusive:
            self.state = self.initial_seed = seed % _STATES
            self.forget_root()
            self.was_seeded = True


class _DeviceStream(Stream):
    """Starts a new root once a graph has run, so that a loop's graphs are all the same."""

    _graphs_run = 0

    def take(self, draws: int = 1) -> torch.Tensor:
        with exclusive:
            if (graphs_run := xlac.graphs_run()) != self._graphs_run:
                self._graphs_run = graphs_run
                self.forget_root()
            return super().take(draws)


class _Thread(threading.local):
    # What this thread draws from in place of that device's own stream.
    stream: Stream | None = None


_thread = _Thread()
_streams: dict[int, Stream] = {}
# What a device that has no stream yet will start from. Seeding must not start XLA, which has to
# wait for `use_spmd` or `torch_xla.launch`.
_first_state: int | None = None


def upload(state: int, device: torch.device) -> torch.Tensor:
    """Returns a bare value (see Note [Views]), so that it does not count as a user's tensor."""
    return _tensors.value_of(xlac.upload(torch.tensor(signed(state), device="cpu"), device))


def _unseeded(index: int) -> int:
    return hash((_ENTROPY, os.getpid(), index)) % _STATES


def _starting_state(device: torch.device) -> int:
    return _unseeded(device.index) if _first_state is None else _first_state


def stream_of(device: torch.device) -> Stream:
    """`device` has an index."""
    if (own := _thread.stream) is not None and own.device == device:
        return own
    if (stream := _streams.get(device.index)) is None:
        stream = _streams.setdefault(device.index, _DeviceStream(device, _starting_state(device)))
    if stream.state == _unseeded(device.index) and _shares_graphs_with_other_processes():
        stream.seed(0)
    return stream


def _shares_graphs_with_other_processes() -> bool:
    """Such processes need equal seeds, or their copies of a replicated tensor would differ."""
    return torch_xla.runtime.is_spmd() and torch_xla.runtime.process_count() > 1


def next_key(device: torch.device, draws: int = 1) -> torch.Tensor:
    return stream_of(device).take(draws)


def end_step(device: torch.device) -> None:
    if (stream := _streams.get(device.index)) is not None:
        stream.forget_root()


def seed_all(seed: int) -> None:
    global _first_state
    # A process that forks after `fork_rng` has restored its state is still unseeded.
    _first_state = None if seed == _unseeded(0) else seed % _STATES
    for stream in filter(None, [*_streams.values(), _thread.stream]):
        stream.seed(_starting_state(stream.device))


def state_before_start() -> int:
    """What the first device would start from."""
    return _unseeded(0) if _first_state is None else _first_state


def stand_in() -> Stream | None:
    return _thread.stream


@contextlib.contextmanager
def drawing_from(stream: Stream) -> Iterator[Stream]:
    """This thread's draws on that device come from `stream`, and leave the device's state alone."""
    before, _thread.stream = _thread.stream, stream
    try:
        yield stream
    finally:
        _thread.stream = before


@contextlib.contextmanager
def under_one_root(device: torch.device) -> Iterator[Stream]:
    """For tracing a graph that will run again with other roots. No earlier draw shares its root."""
    outer = stream_of(device)
    if outer is _thread.stream:
        yield outer
        return
    with drawing_from(Stream(device, outer.state)) as stream:
        try:
            yield stream
        finally:
            if stream.count or stream.was_seeded:
                outer.restore(stream.state)


@contextlib.contextmanager
def root_for(device: torch.device, draws: int) -> Iterator[torch.Tensor]:
    """The root for a run of a graph from `under_one_root`. If it raises, the draws are undone."""
    stream = stream_of(device)
    state = stream.skip(draws)
    stream.forget_root()
    try:
        yield upload(state, device)
    except BaseException:
        stream.restore(state)
        raise


def cpu_generator(device: torch.device) -> torch.Generator:
    """For one draw that runs on the CPU, whose generator takes only 32 bits of a seed."""
    largest_prime = (1 << 32) - 5
    return torch.Generator("cpu").manual_seed(stream_of(device).skip(1) % largest_prime)
