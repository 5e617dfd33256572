"""Keeps the recordings of steps, and decides whether one may run in place of a step's Python.

Note [Recordings]

A node is pure, and joins the lazy graph. A *recording* is a whole compiled graph, which runs at
once and may update tensors. It is valid while its arguments are of the same kind and the Python
state that the step can reach is unchanged. That state includes the settings of Note [Modes].

A `Driver` holds the recordings. A `Session` compares the state once, and then runs any number of
steps: `replay` opens one for each call, and transformers' `generate` one for all its tokens.

    if (result := session.rerun(key, tensors)) is NotImplemented:
        with session.trace(step, tensors) as trace:
            if trace.obstacle:
                return trace.run_unrecorded()  # Or trace.undo().
            entry = trace.compile()
            driver.keep((key, session.facts), entry)
            result = session.run(key, entry, [*tensors, *entry.host.uploads])
"""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla
from torch._dynamo.convert_frame import compile_lock
from torch.utils import _pytree as pytree

from torch_xla_triton import _tensors
from torch_xla_triton.steps import sources, training_steps
from torch_xla_triton.steps.executed import Executed
from torch_xla_triton.steps.host_steps import HostSteps
from torch_xla_triton.steps.recorder import Recorder, live_objects
from torch_xla_triton.steps.recording import Expired, Recording
from torch_xla_triton.steps.watching import Snapshot
from torch_xla_triton.xla.locking import exclusive

Tensors = Sequence[torch.Tensor]
# The objects from which the walk over Python's state starts, by the names that messages use.
Roots = dict[str, Any]


@dataclass
class Entry:
    recording: Recording
    host: HostSteps
    # `Session.rerun` passes over an entry that is not trusted.
    is_trusted: bool = True


class Driver:
    """With `observes`, a profile hook learns which code and objects each traced step uses.

    That slows tracing. It is needed for a step that may run optimizers, or use state to which no
    path leads from the roots, such as a library's globals.
    """

    def __init__(self, capacity: int, observes: bool = False) -> None:
        self.observes, self._capacity = observes, capacity
        # By a step's key and the state's facts. The entries of a list differ in their `pattern`.
        self.entries: dict[Hashable, list[Entry]] = {}
        self.executed, self._host = Executed(), HostSteps()
        # By id, the lists that steps only append to. Their growth is not a change of state.
        self.logs: dict[int, Any] = {}
        self._further_roots: Roots = {}

    def skipped(self) -> set[Any]:
        """The parts of the state that may change without making a recording invalid."""
        return {*self.logs, *self._host.followed(self.executed.users_names)}

    def snapshot(self, roots: Roots, detailed: bool = False) -> Snapshot:
        skipped = () if detailed else self.skipped()
        return Snapshot(roots | self._further_roots, skipped, detailed, self.executed)

    def keep(self, key: Hashable, entry: Entry) -> tuple[Entry | None, bool]:
        """Returns the entry that this one replaces, and whether an old one had to make room."""
        entries = self.entries[key] = self.entries.pop(key, [])
        pattern = entry.recording.pattern
        earlier = next((e for e in entries if e.recording.pattern == pattern), None)
        entries[:] = [*(other for other in entries if other is not earlier), entry]
        is_full = max(len(entries), len(self.entries)) > self._capacity
        del entries[: -self._capacity]
        if len(self.entries) > self._capacity:
            del self.entries[next(iter(self.entries))]
        return earlier, is_full

    def learn(self, roots: Roots, before: Snapshot, host: HostSteps, executed: Executed) -> None:
        """Widens later snapshots to all that an observed call has used."""
        for key, (name, length) in before.lengths.items():
            log = before.objects[key]
            has_grown = isinstance(log, list | deque) and len(log) > length
            if has_grown and all(sources.only_appends(c, name) for c in executed.codes.values()):
                self.logs[key] = log
        self._host = host
        self.executed.add(executed.codes.values())
        reached = self.snapshot(roots).objects
        for key, value in (executed.modules | host.used).items():
            if key not in reached:
                self._further_roots[f"{type(value).__name__} {key:x}"] = value
                reached = self.snapshot(roots).objects
        for function in executed.functions_besides(reached.values()):
            self._further_roots[f"{function.__name__} {id(function):x}"] = function


class Trace:
    """One call of a step, whose work is still pending. One of its three methods ends it."""

    def __init__(self, recorder: Recorder, before: Snapshot) -> None:
        # Its copies of tensors are pending too, so it has to be deleted before any sync.
        self.recorder = recorder
        self.host, self.before, self._start = HostSteps(), before, _tensors.now()
        self.result: Any = None
        # Why no recording can stand for this call, as a clause such as "it reads the clock".
        self.obstacle: str | None = None

    @property
    def returned(self) -> list[torch.Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self.result) if isinstance(leaf, torch.Tensor)]

    def compile(self, consumed: Tensors = (), keeps_aliases: bool = True) -> Entry:
        """The step's writes are undone, and happen when the entry runs. See `Recorder.finish`."""
        recording = self.recorder.finish(self.result, self.host.uploads, consumed, keeps_aliases)
        del self.recorder, self.result
        return Entry(recording, self.host)

    def run_unrecorded(self) -> Any:
        del self.recorder
        torch_xla.sync()
        return self.result

    def undo(self) -> None:
        """Restores tensors, optimizers and schedulers. Does nothing once the trace has ended."""
        if hasattr(self, "recorder"):
            self.recorder.undo()
            for state in reversed(training_steps.take()[1]):
                if state.start > self._start:
                    state.restore()
            del self.recorder, self.result


class Session:
    """A stretch of time in which nothing but its own steps changes what `roots` lead to.

    A step's `key` must differ for arguments of other shapes or types.
    """

    def __init__(self, driver: Driver, roots: Roots) -> None:
        self._driver, self._roots = driver, roots
        self.facts = driver.snapshot(roots).facts
        # For each step that has run, its entry and tensors. Running it again skips their checks.
        self._ready: dict[Hashable, tuple[Entry, list[torch.Tensor]]] = {}

    def rerun(self, key: Hashable, given: Tensors) -> Any:
        """The step's result, or NotImplemented if it has to be traced."""
        ready, tensors = (self._ready and self._ready.get(key)) or (None, None)
        for entry in [ready] if ready else self._driver.entries.get((key, self.facts), ()):
            if entry.is_trusted and entry.host.has_same_settings():
                with contextlib.suppress(Expired):
                    result = self.run(key, entry, [*given, *entry.host.next_uploads()], tensors)
                    entry.host.advance()
                    return result
        return NotImplemented

    def run(
        self, key: Hashable, entry: Entry, given: Tensors, tensors: list[torch.Tensor] | None = None
    ) -> Any:
        """`given` are the step's arguments, followed by its optimizers' uploads."""
        if tensors is None:
            tensors = entry.recording.gather(given)
            self.compute(tensors)
            self._ready[key] = entry, tensors
        else:
            for position, place in entry.recording.arguments:
                tensors[position] = place.find(given)
        return entry.recording.run(tensors, given)

    def compute(self, tensors: Tensors) -> None:
        """Before a step's first run. The step may write to what pending work reads, so all runs."""
        torch_xla.sync()

    @contextlib.contextmanager
    def trace(self, step: Callable[[], Any], given: Tensors) -> Iterator[Trace]:
        """Calls `step`, which uses the tensors `given`. An exception undoes an unfinished trace."""
        # Other threads wait, or their writes would pass for the step's. Dynamo uses XLA tensors
        # while it holds its own lock, so that one is taken first.
        with compile_lock, exclusive:
            self._ready.clear()
            trace = Trace(Recorder(given), self._driver.snapshot(self._roots, detailed=True))
            try:
                trace.obstacle = self._call(step, trace)
                yield trace
            except BaseException:
                trace.undo()
                raise

    def _call(self, step: Callable[[], Any], trace: Trace) -> str | None:
        """Stores the result in `trace`, and returns the obstacle."""
        driver, roots, executed = self._driver, self._roots, Executed()
        existing = live_objects(*HostSteps.KINDS, *Executed.KINDS) if driver.observes else []
        with trace.recorder.tracing(), contextlib.ExitStack() as observers:
            if driver.observes:
                observers.enter_context(trace.host.observing(existing))
                observers.enter_context(executed.observing(existing))
            trace.result = step()
        after = driver.snapshot(roots, detailed=True)
        if driver.observes:
            driver.learn(roots, trace.before, trace.host, executed)
        state = driver.snapshot(roots)
        self.facts = state.facts

        if changed := trace.before.differences(after, driver.skipped()):
            return f"it changes {changed[0]}"
        if trace.host.obstacle:
            return trace.host.obstacle
        if executed.outside:
            return f"it reads {executed.outside}"
        if state.beyond_reach:
            return f"it reads {state.beyond_reach}, which is too large to compare"
        if trace.recorder.uses_set_aside(trace.returned):
            return "it uses a tensor that a failed graph was to compute"
        if driver.observes and trace.recorder.leftovers(trace.returned):
            return "it keeps a new tensor that it does not return"
        return "it sets the random state" if trace.recorder.sets_random_state() else None
