"""`replay`: runs a step's graph again without tracing it again."""

import contextlib
import functools
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla
from torch.utils import _pytree as pytree

from torch_xla_triton.steps import sources
from torch_xla_triton.steps.executed import Executed
from torch_xla_triton.steps.host_steps import HostSteps, reads_settings
from torch_xla_triton.steps.recorder import Recorder, live_objects, undisturbed
from torch_xla_triton.steps.recording import Expired, Recording
from torch_xla_triton.steps.watching import Snapshot
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters, graphs

_MAX_RECORDINGS = 32
# After this many calls in a row that were traced, the user is told why.
_PATIENCE = 8
# A step that has not settled is then recorded only once in so many calls, since that is slow.
_RETRY_INTERVAL = 32


def replay(step: Callable[..., Any], state: Iterable[torch.Tensor] = ()) -> Callable[..., Any]:
    """A version of `step` that runs as one graph, and skips Python once that graph has settled.

    `step` is traced until two calls give the same graph. From then on it is not called. It follows
    the XLA tensors that `step` reads and writes, and the settings, step counts and schedulers of
    SGD, Adam and AdamW. It is traced again when anything else changes that it can read: a variable,
    an attribute of an object, class or module, the environment, or one of PyTorch's settings. A
    step that changes such things itself, or reads a clock or a file, is traced in every call, with
    a warning that says why.

    Args:
        step: Takes and returns XLA tensors, or containers of them. It must not read on the host a
            value that it computes.
        state: Not needed. No tensor listed here may share memory with an argument.

    Example:
        >>> total = torch.zeros(2, device="xla")
        >>> add = torch_xla_triton.replay(lambda x: total.add_(x).sum())
        >>> [add(torch.ones(2, device="xla")).item() for _ in range(4)]
        [2.0, 4.0, 6.0, 8.0]
    """
    if torch_xla.runtime.is_spmd():
        raise NotImplementedError("replay does not work under SPMD.")
    replayer = _Replayer(step, list({id(tensor): tensor for tensor in state}.values()))

    # Given a compiled function's attributes, `disable` would wrap that function in place of this.
    @torch.compiler.disable
    @functools.wraps(step, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return replayer.call(args, kwargs)

    return run


@dataclass
class _Entry:
    recording: Recording
    host: HostSteps
    # The optimizers' settings when it was recorded, and which of them have been seen to change with
    # no effect on the graph. The step might also use one itself.
    settings: list[str]
    harmless: set[int]
    is_confirmed: bool

    def changed(self, settings: list[str]) -> set[int]:
        pairs = itertools.zip_longest(self.settings, settings)
        return {position for position, (then, now) in enumerate(pairs) if then != now}


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    # The snapshot has its state.
    return type(leaf), leaf if isinstance(leaf, Hashable) else None


class _Replayer:
    def __init__(self, step: Callable[..., Any], state: list[torch.Tensor]) -> None:
        self._step, self._state = step, state
        self._name = getattr(step, "__name__", "step")
        # By the state that they were recorded in. Gradients that are there or not make several.
        self._entries: dict[Hashable, list[_Entry]] = {}
        # What the step has turned out to use, though no walk from it leads there, and to append to.
        self._used: dict[str, Any] = {}
        self._logs: dict[int, Any] = {}
        self._host, self._executed = HostSteps(), Executed()
        self._last_traced: Snapshot | None = None
        self._failures = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        arguments = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._check([*self._state, *arguments])
        # A gradient must not reach a view's base, since the next call has another offset in it.
        given = [
            t if storage.is_like_base(t) else t.detach().requires_grad_(t.requires_grad)
            for t in arguments
        ]
        remaining = iter(given)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]

        with graphs.default_device(
            next((t.device for t in (*given, *self._state)), torch_xla.device())
        ):
            key = structure, tuple(map(_describe, leaves))
            result = self._replayed(key, others, given)
            if result is NotImplemented:
                args, kwargs = pytree.tree_unflatten(leaves, structure)
                result = self._traced(key, others, given, lambda: self._step(*args, **kwargs))
        originals = {
            id(new): old for new, old in zip(given, arguments, strict=True) if new is not old
        }
        if originals:
            return pytree.tree_map(lambda leaf: originals.get(id(leaf), leaf), result)
        return result

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        if not all(map(storage.is_lazy, tensors)):
            raise ValueError("replay: every tensor among the state and arguments must be on XLA.")
        if len({id(tensor.untyped_storage()) for tensor in tensors}) < len(tensors):
            raise ValueError("replay: no two of the state and arguments may share memory.")

    def _skipped(self) -> set[Any]:
        return {*self._logs, *self._host.followed(self._executed.users_names)}

    def _snapshot(self, others: list[Any], detailed: bool = False) -> Snapshot:
        roots = {self._name: self._step, "arguments": others}
        roots |= self._used
        return Snapshot(roots, () if detailed else self._skipped(), detailed, self._executed)

    def _replayed(self, key: Hashable, others: list[Any], given: list[torch.Tensor]) -> Any:
        for entry in self._entries.get((key, self._snapshot(others).facts), ()):
            if entry.is_confirmed and entry.changed(entry.host.followed_values()) <= entry.harmless:
                with contextlib.suppress(Expired):
                    inputs = [*given, *entry.host.next_uploads()]
                    tensors = entry.recording.gather(inputs)
                    torch_xla.sync()
                    result = entry.recording.run(tensors, inputs)
                    entry.host.advance()
                    counters.add("TritonReplays")
                    self._failures, self._last_traced = 0, None
                    return result
        return NotImplemented

    @undisturbed()
    def _traced(
        self, key: Hashable, others: list[Any], given: list[torch.Tensor], step: Callable[[], Any]
    ) -> Any:
        if self._failures >= _PATIENCE and self._failures % _RETRY_INTERVAL > 1:
            self._failures += 1
            result = step()
            torch_xla.sync()
            return result

        recorder, host, executed = Recorder(given), HostSteps(), Executed()
        before = self._snapshot(others, detailed=True)
        try:
            existing = live_objects(*HostSteps.KINDS, *Executed.KINDS)
            with recorder.tracing(), host.observing(existing), executed.observing(existing):
                result = step()
            returned = [
                leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)
            ]
            if not all(map(storage.is_lazy, returned)) or not (returned or recorder.has_effects()):
                raise ValueError("replay: the step must update or return tensors, all on XLA.")
        except BaseException:
            recorder.undo()
            raise

        cause = self._learn(before, others, host, executed) or host.obstacle
        state = self._snapshot(others)
        if not cause and executed.outside:
            cause = f"it reads {executed.outside}"
        if not cause and state.beyond_reach:
            cause = f"it reads {state.beyond_reach}, which is too large to compare"
        if not cause and recorder.uses_set_aside(returned):
            cause = "it uses a tensor that a failed graph was to compute"
        if not cause and recorder.leftovers(returned):
            cause = "it keeps a new tensor that it does not return"
        if not cause and recorder.sets_random_state():
            cause = "it sets the random state"
        if cause:
            del recorder
            torch_xla.sync()
            self._fail(cause)
            return result

        recording = recorder.finish(result, len(given), host.uploads, keeps_aliases=True)
        del recorder, result, returned
        self._keep((key, state.facts), _Entry(recording, host, host.settings, set(), False), before)
        inputs = [*given, *host.uploads]
        tensors = recording.gather(inputs)
        torch_xla.sync()
        return recording.run(tensors, inputs)

    def _learn(
        self, before: Snapshot, others: list[Any], host: HostSteps, executed: Executed
    ) -> str | None:
        """Notes what a traced call has used, and names what it has changed, if anything."""
        after = self._snapshot(others, detailed=True)
        for key, (name, length) in before.lengths.items():
            log = before.objects[key]
            has_grown = isinstance(log, list | deque) and len(log) > length
            if has_grown and all(sources.only_appends(c, name) for c in executed.codes.values()):
                self._logs[key] = log
        self._host = host
        self._executed.add(executed.codes.values())
        changed = before.differences(after, self._skipped())
        after = self._snapshot(others)
        for key, value in (executed.modules | host.used).items():
            if key not in after.objects:
                self._used[f"{type(value).__name__} {key:x}"] = value
                after = self._snapshot(others)
        for function in executed.functions_besides(after.objects.values()):
            self._used[f"{function.__name__} {id(function):x}"] = function
        return f"it changes {changed[0]}" if changed else None

    def _keep(self, key: Hashable, entry: _Entry, state: Snapshot) -> None:
        entries = self._entries[key] = self._entries.pop(key, [])
        pattern = entry.recording.pattern
        earlier = next((e for e in entries if e.recording.pattern == pattern), None)
        if earlier is None:
            last, self._last_traced = self._last_traced, state
            changed = last and state.differences(last, self._skipped())
            if changed or max(len(self._entries), len(entries) + 1) > _MAX_RECORDINGS:
                self._fail(
                    f"{changed[0]} keeps changing" if changed else "its arguments keep changing"
                )
        elif cause := entry.recording.difference(earlier.recording):
            self._fail(cause)
        else:
            entry.is_confirmed = True
            if not reads_settings(self._executed.users_names):
                entry.harmless = earlier.harmless | earlier.changed(entry.settings)
            elif earlier.changed(entry.settings):
                self._fail("it reads an optimizer's settings, which keep changing")
            if self._logs:
                warnings.warn(
                    f"replay: '{self._name}' appends to a list, which it will no longer do.",
                    stacklevel=1,
                )
        entries[:] = [*(other for other in entries if other is not earlier), entry][
            -_MAX_RECORDINGS:
        ]
        if len(self._entries) > _MAX_RECORDINGS:
            del self._entries[next(iter(self._entries))]

    def _fail(self, cause: str) -> None:
        self._failures += 1
        if self._failures == _PATIENCE:
            warnings.warn(
                f"replay: '{self._name}' is traced in every call, because {cause}.", stacklevel=1
            )
