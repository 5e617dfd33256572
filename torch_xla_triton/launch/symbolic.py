"""Numbers that a compiler knows only as expressions of its inputs' sizes.

Note [Sized launches]

Reading the value of such a number guards the compiled function on it, so that each length would be
traced again. A launch reads only what Triton compiles in: constexprs, options, and whether an
integer needs 64 bits. For its other scalars Triton is shown the value of the call that is being
traced, and the expression goes into the graph, as do those of the grid and of the buffers' shapes.

The launch is built once the sizes are known, in compile/kernels/sized.py. If the graph is padded,
it has the largest grid of its bucket, and the kernel loads its true grid and scalars from memory.
"""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.kernel import arguments

Path = tuple[int, ...]
Symbolic = torch.SymInt | torch.SymFloat

_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# Set while a back end compiles that can build a launch for any sizes.
allowed = contextvars.ContextVar("symbolic_launches", default=False)


def are_kept() -> bool:
    """An exported program holds finished launches."""
    return allowed.get() and not torch.compiler.is_exporting()


def is_symbolic(value: Any) -> bool:
    """Whether it is a number that can still change, and that has a value in this call."""
    if not isinstance(value, Symbolic):
        return False
    return bool(value.node.expr.free_symbols) and value.node.has_hint()


def fixed(value: Any) -> Any:
    """As a plain number, if it is symbolic. The graph is then guarded on that value."""
    return _PLAIN_TYPES[type(value)](value) if type(value) in _PLAIN_TYPES else value


def current(value: Any) -> Any:
    """The value in the call that is being traced. This adds no guard."""
    return value.node.hint if is_symbolic(value) else value


def _stand_in(number: Symbolic) -> int | float:
    if isinstance(number, torch.SymFloat):
        return float(current(number))
    # These comparisons are guards. They keep the type that Triton chooses.
    if not -(1 << 31) <= number < 1 << 31 and not -(1 << 63) <= number < 1 << 63:
        return int(number)
    # Triton would compile a 1 in.
    return 3 if current(number) == 1 else int(current(number))


def with_stand_ins(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[Path, Symbolic]]:
    """The arguments to show Triton, and each number that was replaced, by its path."""
    replaced: dict[Path, Symbolic] = {}
    positions = {name: position for position, name in enumerate(function.arg_names)}

    def show(path: Path, value: Any) -> Any:
        if isinstance(value, tuple):
            return arguments.tuple_like(value, [show((*path, i), v) for i, v in enumerate(value)])
        if not is_symbolic(value):
            return value
        replaced[path] = value
        return _stand_in(value)

    def show_argument(position: int, value: Any) -> Any:
        is_compiled_in = position >= len(positions) or function.params[position].is_constexpr
        return value if is_compiled_in else show((position,), value)

    shown = tuple(show_argument(position, value) for position, value in enumerate(args))
    named = {
        name: show_argument(positions.get(name, len(positions)), value)
        for name, value in kwargs.items()
    }
    return shown, named, replaced


def restored(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    bound: dict[str, Any],
    replaced: dict[Path, Symbolic],
) -> dict[str, Any]:
    """`bound` without the stand-ins, from which a grid function would get a fixed grid."""
    if not replaced:
        return bound
    given = arguments.bind(function, args, kwargs)
    names = {function.arg_names[path[0]] for path in replaced}
    return bound | {name: given[name] for name in names}
