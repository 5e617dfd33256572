"""`replay`: runs a step's graph again without tracing it again. See Note [Recordings]."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch_xla
from torch.utils import _pytree as pytree

from torch_xla_triton.steps.driver import Driver, Entry, Session
from torch_xla_triton.steps.host_steps import reads_settings
from torch_xla_triton.steps.watching import Snapshot
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters, graphs

_MAX_RECORDINGS = 32
# After this many calls in a row that were traced, the user is told why.
_PATIENCE = 8
# Recording is slow, so after that it is tried in only two of every so many calls.
_RETRY_INTERVAL = 32


def replay(step: Callable[..., Any]) -> Callable[..., Any]:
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

    Example:
        >>> total = torch.zeros(2, device="xla")
        >>> add = torch_xla_triton.replay(lambda x: total.add_(x).sum())
        >>> [add(torch.ones(2, device="xla")).item() for _ in range(4)]
        [2.0, 4.0, 6.0, 8.0]
    """
    if torch_xla.runtime.is_spmd():
        raise NotImplementedError("replay does not work under SPMD.")
    replayer = _Replayer(step)

    # `updated=()`: with the attributes of a compiled `step`, `disable` would wrap `step` instead.
    @torch.compiler.disable
    @functools.wraps(step, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return replayer.call(args, kwargs)

    return run


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    # The snapshot compares the contents of a mutable argument.
    return type(leaf), leaf if isinstance(leaf, Hashable) else None


class _Replayer:
    """Trusts a recording once two traces agree, and warns about a step that never gets that far."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step, self._name = step, getattr(step, "__name__", "step")
        self._driver = Driver(_MAX_RECORDINGS, observes=True)
        self._last_traced: Snapshot | None = None
        self._failures = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        arguments = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not all(map(storage.is_lazy, arguments)):
            raise ValueError("replay: every tensor among the arguments must be on XLA.")
        if len({id(tensor.untyped_storage()) for tensor in arguments}) < len(arguments):
            raise ValueError("replay: no two arguments may share memory.")
        # A gradient must not reach a view's base, since the next call has another offset in it.
        given = [
            t if storage.is_like_base(t) else t.detach().requires_grad_(t.requires_grad)
            for t in arguments
        ]
        remaining = iter(given)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]

        with graphs.default_device(given[0].device if given else torch_xla.device()):
            key = structure, tuple(map(_describe, leaves))
            session = Session(self._driver, {self._name: self._step, "arguments": others})
            if (result := session.rerun(key, given)) is NotImplemented:
                args, kwargs = pytree.tree_unflatten(leaves, structure)
                result = self._traced(session, key, given, lambda: self._step(*args, **kwargs))
            else:
                counters.add("TritonReplays")
                self._failures, self._last_traced = 0, None
        originals = {
            id(new): old for new, old in zip(given, arguments, strict=True) if new is not old
        }
        if originals:
            return pytree.tree_map(lambda leaf: originals.get(id(leaf), leaf), result)
        return result

    def _traced(
        self, session: Session, key: Hashable, given: list[torch.Tensor], step: Callable[[], Any]
    ) -> Any:
        if self._failures >= _PATIENCE and self._failures % _RETRY_INTERVAL > 1:
            self._failures += 1
            result = step()
            torch_xla.sync()
            return result

        with session.trace(step, given) as trace:
            has_tensors = bool(trace.returned) or trace.recorder.has_effects()
            if not (has_tensors and all(map(storage.is_lazy, trace.returned))):
                raise ValueError("replay: the step must update or return tensors, all on XLA.")
            if trace.obstacle:
                result = trace.run_unrecorded()
                self._fail(trace.obstacle)
                return result
            entry = trace.compile()
            self._keep((key, session.facts), entry, trace.before)
            return session.run(key, entry, [*given, *entry.host.uploads])

    def _keep(self, key: Hashable, entry: Entry, state: Snapshot) -> None:
        entry.is_trusted = False
        earlier, is_full = self._driver.keep(key, entry)
        if earlier is None:
            last, self._last_traced = self._last_traced, state
            if changed := last and state.differences(last, self._driver.skipped()):
                self._fail(f"{changed[0]} keeps changing")
            elif is_full:
                self._fail("its arguments keep changing")
        elif cause := entry.recording.difference(earlier.recording):
            self._fail(cause)
        elif not entry.recording.tables.reconcile(earlier.recording.tables):
            self._fail("a table of pointers that it is given keeps changing")
        else:
            entry.is_trusted = True
            changed_settings = earlier.host.differences(entry.host.settings)
            if not reads_settings(self._driver.executed.users_names):
                entry.host.harmless = earlier.host.harmless | changed_settings
            elif changed_settings:
                self._fail("it reads an optimizer's settings, which keep changing")
            if self._driver.logs:
                warnings.warn(
                    f"replay: '{self._name}' appends to a list, which it will no longer do.",
                    stacklevel=1,
                )

    def _fail(self, cause: str) -> None:
        self._failures += 1
        if self._failures == _PATIENCE:
            warnings.warn(
                f"replay: '{self._name}' is traced in every call, because {cause}.", stacklevel=1
            )
