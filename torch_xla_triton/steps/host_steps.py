"""What a step does on the host.

The steps of SGD, Adam, AdamW and their schedulers are repeated with each run of a recording.
Anything else that is found here is an obstacle to recording.
"""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch_xla.debug.metrics as metrics
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torch_xla_triton.launch.tables import contents
from torch_xla_triton.ops.optimizers import torch_optim
from torch_xla_triton.xla import counters

# The settings that reach the device in an optimizer's upload.
_UPLOADED = ("lr", "betas", "eps", "weight_decay", "dampening", "momentum")


def _random_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return (
        bytes(torch.get_rng_state().numpy()),
        random.getstate(),
        bytes(numpy_state[1]),
        numpy_state[2],
    )


def _reads() -> int:
    """Tables of pointers do not count, since a recording checks that they stay the same."""
    return counters.downloads() - (metrics.counter_value(contents.DOWNLOADS) or 0)


def _followed_keys(group: dict[str, Any]) -> list[str]:
    """The uploaded settings. An XLA tensor and a zero momentum are built into the graph."""
    keys = [key for key in _UPLOADED if key in group and not getattr(group[key], "is_xla", False)]
    return [key for key in keys if key != "momentum" or group[key]]


def _settings(optimizer: Any) -> list[str]:
    values = (group.get(key) for group in optimizer.param_groups for key in _UPLOADED)
    return [repr(id(value) if getattr(value, "is_xla", False) else value) for value in values]


def reads_settings(names: set[str]) -> bool:
    """Whether code with these names may look at what an optimizer uploads, such as its rate."""
    return "param_groups" in names and not names.isdisjoint(_UPLOADED)


class HostSteps:
    """The host's part of one call of a step, which is made inside `observing`."""

    # `observing` takes all the objects of these types that exist.
    KINDS = (LRScheduler, Optimizer)

    def __init__(self) -> None:
        # The optimizers that stepped, by id.
        self.used: dict[int, Any] = {}
        # Why the call cannot be repeated without its Python, if there is a reason.
        self.obstacle: str | None = None
        self.uploads: list[torch.Tensor] = []
        # The optimizers' settings when the call began, and the positions of those that have been
        # seen to change without changing the graph.
        self.settings: list[str] = []
        self.harmless: set[int] = set()
        self._repeats: list[tuple[Any, int, torch_optim.Upload]] = []
        # Each scheduler that stepped, as often as it did.
        self._schedulers: list[LRScheduler] = []

    @contextlib.contextmanager
    def observing(self, objects: list[Any]) -> Iterator[None]:
        existing = {id(v): v for v in objects if issubclass(type(v), self.KINDS)}
        counts = {v: _count(v) for v in existing.values() if isinstance(v, LRScheduler)}
        settings = {key: _settings(v) for key, v in existing.items() if isinstance(v, Optimizer)}
        uploads: list[torch_optim.Upload] = []
        before = _random_states(), _reads()

        def note_optimizer(optimizer: Any, *_: Any) -> None:
            self.used[id(optimizer)] = optimizer
            if _settings(optimizer) != settings.get(id(optimizer)) or any(
                _count(scheduler) != count for scheduler, count in counts.items()
            ):
                self.obstacle = "it changes an optimizer's settings before it steps"

        token = torch_optim.uploads.set(uploads)
        try:
            with register_optimizer_step_pre_hook(note_optimizer):
                yield
        finally:
            torch_optim.uploads.reset(token)

        if _random_states() != before[0]:
            self.obstacle = "it draws random numbers on the host"
        if _reads() != before[1]:
            self.obstacle = "it reads a tensor on the host"
        self.settings = [value for key in self.used for value in settings.get(key, ())]
        self._follow_optimizers(uploads)
        self._follow_schedulers(counts, settings)

    def _follow_optimizers(self, uploads: list[torch_optim.Upload]) -> None:
        groups = {
            id(parameter): (optimizer, index)
            for optimizer in self.used.values()
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        for upload in uploads:
            if id(upload.parameter) in groups:
                self.uploads.append(upload.tensor)
                self._repeats.append((*groups[id(upload.parameter)], upload))

    def _follow_schedulers(self, counts: dict[LRScheduler, int], settings: dict[int, Any]) -> None:
        # A chain of schedulers steps its parts itself, so those must not be stepped again.
        inner = {id(part) for scheduler in counts for part in getattr(scheduler, "_schedulers", ())}
        for scheduler, count in counts.items():
            if id(scheduler) not in inner:
                self._schedulers += [scheduler] * (_count(scheduler) - count)
        scheduled = {id(scheduler.optimizer) for scheduler in self._schedulers}
        if not scheduled <= {id(optimizer) for optimizer, _, _ in self._repeats}:
            self.obstacle = "it steps the scheduler of an optimizer other than SGD, Adam and AdamW"
        for optimizer in self.used.values():
            if id(optimizer) not in scheduled and _settings(optimizer) != settings.get(
                id(optimizer)
            ):
                self.obstacle = "it changes an optimizer's settings"

    def followed(self, names: set[str]) -> set[Any]:
        """The state that `advance` and `next_uploads` keep current, as `Snapshot`'s `skipped`.

        `names` are those in the step's code, which may look at a count of steps itself.
        """
        skipped: set[Any] = set()
        for optimizer, index, upload in self._repeats:
            group = optimizer.param_groups[index]
            skipped.update((id(group), key) for key in _followed_keys(group))
            if not {"state", "step"} <= names:
                skipped.update(map(id, upload.counts))
            skipped.add((id(vars(optimizer)), "_opt_called"))
        return skipped

    def differences(self, settings: list[str]) -> set[int]:
        pairs = itertools.zip_longest(self.settings, settings)
        return {position for position, (then, now) in enumerate(pairs) if then != now}

    def has_same_settings(self) -> bool:
        """The step's own code may have built a setting into its graph, unless it is harmless."""
        now = [value for optimizer in self.used.values() for value in _settings(optimizer)]
        return self.differences(now) <= self.harmless

    def next_uploads(self) -> list[torch.Tensor]:
        return [
            up.next_tensor(optimizer.param_groups[index]) for optimizer, index, up in self._repeats
        ]

    def advance(self) -> None:
        """Takes the optimizers' and schedulers' steps again."""
        for _, _, upload in self._repeats:
            torch_optim.advance(upload.counts)
        for scheduler in self._schedulers:
            scheduler.step()


def _count(scheduler: Any) -> int:
    """A chain of schedulers has no count of its own."""
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    return max(map(_count, getattr(scheduler, "_schedulers", ())), default=0)
