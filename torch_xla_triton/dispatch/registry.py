"""Keeps the declared layers, and installs them stage by stage. See Note [Operators]."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels
from torch_xla_triton.dispatch.stages import KEYS, ON_DEMAND, Stage
from torch_xla_triton.patching import Origin, refuse_after_init

T = TypeVar("T")


class Declaration(NamedTuple):
    origin: Origin
    # Takes the operator's name. None if the stage's sweep installs it, from `value`.
    install: Callable[[str], None] | None
    value: Any = None


class Layer(NamedTuple):
    """A kernel that has been installed."""

    key: str
    stage: Stage
    origin: Origin
    # The name of its file in csrc/torch. None if it is written in Python.
    native_file: str | None


_declared: defaultdict[Stage, dict[str, Declaration]] = defaultdict(dict)
_sweeps: defaultdict[Stage, list[tuple[Origin, Callable[[], None]]]] = defaultdict(list)
_installed: defaultdict[str, list[Layer]] = defaultdict(list)


def add(name: str, stage: Stage, declaration: Declaration) -> None:
    refuse_after_init(declaration.origin)
    if (other := _declared[stage].get(name)) is not None:
        raise _conflict(name, stage, other.origin, declaration.origin)
    _declared[stage][name] = declaration


def sweep(stage: Stage) -> Callable[[T], T]:
    """For a function that finds its operators itself. It runs after the stage's declared layers."""

    def declare(function: Any) -> Any:
        refuse_after_init(origin := Origin.of_caller(function, None))
        _sweeps[stage].append((origin, function))
        return function

    return declare


def declared(stage: Stage) -> dict[str, Declaration]:
    """By the operator's name."""
    return _declared[stage]


def inherited(name: str, stage: Stage) -> Declaration | None:
    """For the rules that a name with no overload gives to all its overloads, `out=` included."""
    family, _, overload = name.partition(".")
    without_out = f"{family}.{overload.removesuffix('out').removesuffix('_')}"
    found = _declared[stage].get(without_out) or _declared[stage].get(family)
    return found if found is not None and found.install is None else None


def install() -> None:
    """The dispatcher calls the newest kernel first, so the last stage is installed first."""
    for stage in reversed(Stage):
        if stage not in ON_DEMAND:
            install_stage(stage)


@functools.cache
def install_stage(stage: Stage) -> None:
    for name, declaration in sorted(_declared[stage].items()):
        if declaration.install is not None:
            declaration.install(name)
            _record(stage, declaration.origin)
    for origin, function in sorted(_sweeps[stage], key=lambda entry: entry[0]):
        function()
        _record(stage, origin)


def layers() -> dict[str, list[Layer]]:
    """By the operator's name, in the order in which a call passes through them."""
    return {
        name: sorted(reversed(found), key=lambda layer: KEYS.index(layer.key))
        for name, found in _installed.items()
    }


def _record(stage: Stage, installer: Origin) -> None:
    native = _tensors.take_overrides()
    kernels.note_native((name, key) for name, key, _ in native)
    for name, key, file in [*native, *((*each, None) for each in kernels.take_registrations())]:
        rule = inherited(name, stage)
        origin = installer if rule is None else rule.origin
        for other in _installed[name]:
            if other.stage is stage and other.origin != origin:
                raise _conflict(name, stage, other.origin, origin)
        _installed[name].append(Layer(key, stage, origin, file and os.path.basename(file)))


def _conflict(name: str, stage: Stage, *origins: Origin) -> RuntimeError:
    first, second = sorted(origins)
    return RuntimeError(f"{first} and {second} both give {name} a layer at {stage}.")
