"""The one way to change PyTorch, torch_xla, Triton and other libraries, apart from operators.

Note [Patches]

A patch is declared beside its code, with one of the functions below. Declaring changes nothing:
`init()` imports every module of the package, and then applies what they have declared.

    @patch(torch.nn.Module, "_apply")
    def keep_parameters(apply):
        "The first paragraph of the docstring is the cause, which `print_patches()` shows."
        return wrapper_of_apply

A patch must leave the behaviour of other tensors as it was. Several patches of one attribute nest
by the names of their modules, whatever the order of imports. If the order matters, one of them says
that it is the `innermost` or the `outermost`.
"""

import functools
import inspect
import pkgutil
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import wrapt
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

T = TypeVar("T")
Function = Callable[..., Any]

_FOR_TORCHSCRIPT = "__prepare_scriptable__"
# Nothing works without these libraries, so an attribute that is missing from them is an error.
_REQUIRED = ("torch", "torch_xla", "_XLAC", "triton")


class Origin(NamedTuple):
    """Where a patch or an operator's layer is declared, and why."""

    file: str
    line: int
    cause: str

    @classmethod
    def of_caller(cls, function: Any, cause: str | None, depth: int = 2) -> "Origin":
        frame = sys._getframe(depth)
        while isinstance(function, functools.partial):
            function = function.func
        if cause is None and str(getattr(function, "__module__", "")).startswith(__package__):
            cause = function.__doc__
        file = frame.f_code.co_filename.rpartition(f"{__package__}/")[2]
        return cls(file, frame.f_lineno, " ".join((cause or "").partition("\n\n")[0].split()))

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Patch(NamedTuple):
    # Lower ones are applied first, and so end up further inside.
    rank: int
    origin: Origin
    # From the attribute's value to its new one.
    change: Function
    aliases: Sequence[str] = ()


_REPLACING, _INNERMOST, _ANYWHERE, _OUTERMOST = range(4)
# By the owner's name and the attribute's.
_patches: defaultdict[tuple[str, str], list[Patch]] = defaultdict(list)
_owners: dict[str, Any] = {}
_actions: list[Patch] = []
_is_applied = False


def patch(
    owner: Any,
    *names: str,
    innermost: bool = False,
    outermost: bool = False,
    aliases: Sequence[str] = (),
    cause: str | None = None,
) -> Callable[[T], T]:
    """Each named attribute of `owner` becomes what the decorated function makes of its value.

    `owner` is a module or a class. As text, such as "accelerate.accelerator:Accelerator", it is
    patched when the program imports it. `aliases`, such as "torch.cuda:seed", are other names of
    the same attribute, which get the new value too.
    """
    rank = _INNERMOST if innermost else _OUTERMOST if outermost else _ANYWHERE

    def declare(wrap: Any) -> Any:
        change = functools.partial(_wrapped, wrap)
        _add(owner, names, Patch(rank, Origin.of_caller(wrap, cause), change, aliases))
        return wrap

    return declare


def replace(
    owner: Any, *names: str, aliases: Sequence[str] = (), cause: str | None = None
) -> Callable[[T], T]:
    """Like `patch`, but the decorated object is itself the new value. The name may be new."""

    def declare(value: Any) -> Any:
        origin = Origin.of_caller(value, cause)
        _add(owner, names, Patch(_REPLACING, origin, lambda _: value, aliases))
        return value

    return declare


def at_init(*, first: bool = False, cause: str | None = None) -> Callable[[T], T]:
    """For a change that is not an attribute, such as a hook or an entry in another's table.

    The decorated function is called after the attributes are patched, or before them if `first`.
    """

    def declare(action: Any) -> Any:
        refuse_after_init(origin := Origin.of_caller(action, cause))
        _actions.append(Patch(_INNERMOST if first else _ANYWHERE, origin, action))
        return action

    return declare


def provide_as(name: str, module_name: str) -> None:
    """Makes one of our modules importable as `name`. Its docstring gives the cause."""
    module, (package, _, attribute) = sys.modules[module_name], name.rpartition(".")

    def enter(_: Any) -> Any:
        sys.modules[name] = module
        return module

    _add(package, [attribute], Patch(_REPLACING, Origin.of_caller(None, module.__doc__), enter))


def after_import(module: str, change: Callable[[Any], None], cause: str | None) -> None:
    """Calls `change` with a module once the program has imported it.

    If the library's release lacks the module, or an attribute that `change` reads, that warns. An
    error would also break the library's import for programs that never need the change.
    """
    library, *path = module.split(".")

    def warn(missing: str) -> None:
        warnings.warn(
            f"torch_xla_triton cannot patch {missing}, which this version lacks. It is needed on"
            f" XLA tensors: {' '.join((cause or '').split())}",
            stacklevel=1,
        )

    def look_for_module(package: Any) -> None:
        places = [Path(folder, *path) for folder in getattr(package, "__path__", ())]
        is_there = any(place.is_dir() or place.with_suffix(".py").exists() for place in places)
        if not is_there and module not in sys.modules:
            warn(module)

    def apply(imported: Any) -> None:
        try:
            change(imported)
        except AttributeError as error:
            if library in _REQUIRED:
                raise
            warn(f"{getattr(error.obj, '__name__', module)}.{error.name}")

    if library not in _REQUIRED:
        wrapt.register_post_import_hook(look_for_module, library)
    wrapt.register_post_import_hook(apply, module)


def leave_uncompiled(function: Any) -> Any:
    """After a graph break, Dynamo would try to compile `function` and all that it calls."""
    if hasattr(function, "__code__"):
        skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        set_code_exec_strategy(function.__code__, skip)
    return function


def refuse_after_init(origin: Origin) -> None:
    if _is_applied:
        raise RuntimeError(f"{origin} declares a change after init(), which would never apply it.")


def apply_all() -> None:
    global _is_applied
    _is_applied = True
    actions = sorted(_actions, key=_order)
    for action in actions:
        if action.rank == _INNERMOST:
            action.change()
    for owner, name in sorted(_patches):
        if owner in _owners:
            _apply(owner, name)
        else:
            cause = min(_patches[owner, name], key=_order).origin.cause
            after_import(owner.partition(":")[0], functools.partial(_apply, owner, name), cause)
    for action in actions:
        if action.rank != _INNERMOST:
            action.change()


def declared() -> Iterator[tuple[str, Origin]]:
    """Each patch with its target, the outermost first, and then each action with its name."""
    for (owner, name), patches in sorted(_patches.items()):
        for each in sorted(patches, key=_order, reverse=True):
            yield f"{owner}{'.' if ':' in owner else ':'}{name}", each.origin
    for action in sorted(_actions, key=_order):
        yield f"{getattr(action.change, '__name__', 'a call').strip('_')}()", action.origin


def _order(patch: Patch) -> tuple[int, Origin]:
    return patch.rank, patch.origin


def _add(owner: Any, names: Sequence[str], patch: Patch) -> None:
    refuse_after_init(patch.origin)
    if isinstance(owner, str):
        owner_name = owner
    else:
        is_module = inspect.ismodule(owner)
        owner_name = owner.__name__ if is_module else f"{owner.__module__}:{owner.__qualname__}"
        _owners[owner_name] = owner
    for name in names:
        for other in _patches[owner_name, name]:
            if other.rank == patch.rank != _ANYWHERE:
                raise RuntimeError(
                    f"{other.origin} and {patch.origin} claim one place among the patches of"
                    f" {owner_name}.{name}."
                )
        _patches[owner_name, name].append(patch)


def _apply(owner_name: str, name: str, _module: Any = None) -> None:
    patches = sorted(_patches[owner_name, name], key=_order)
    owner = _owners.get(owner_name) or pkgutil.resolve_name(owner_name)
    value = None if patches[0].rank == _REPLACING else getattr(owner, name)
    for each in patches:
        value = each.change(value)
    setattr(owner, name, value)
    for alias in (alias for each in patches for alias in each.aliases):
        module, _, path = alias.partition(":")
        holder, _, attribute = path.rpartition(".")
        setattr(pkgutil.resolve_name(f"{module}:{holder}"), attribute, value)


def _wrapped(wrap: Function, original: Any) -> Any:
    if (wrapper := wrap(original)) is original:
        return original
    if inspect.isfunction(original) and inspect.isfunction(wrapper):
        # TorchScript compiles a function's source. `import torch.distributed.optim` scripts Adam's.
        vars(wrapper)[_FOR_TORCHSCRIPT] = vars(original).get(_FOR_TORCHSCRIPT, lambda: original)
    return leave_uncompiled(wrapper)
