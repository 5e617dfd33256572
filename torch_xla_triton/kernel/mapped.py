"""A kernel that runs another for many examples, with one axis of its grid choosing the example."""

import functools
import re
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from torch_xla_triton.kernel import sources
from torch_xla_triton.kernel.compiled import Kernel

Path = tuple[int, ...]

_AXES = "xyz"


def spare_axis(kernel: Kernel, grid: tuple[int, ...]) -> int | None:
    """One that has a single program, and that the kernel never asks about."""
    text = kernel.compiled.asm.get("ttir")
    if (
        text is None
        or not isinstance(kernel.function, triton.JITFunction)
        or kernel.cooperative
        or kernel.cluster != (1, 1, 1)
        or re.search(r"%n?(ctaid|clusterid)", text)  # In inline assembly.
    ):
        return None
    asked = re.findall(r"tt\.get_(?:program_id|num_programs) (\w)", text)
    spare = (axis for axis, name in enumerate(_AXES) if grid[axis] == 1 and name not in asked)
    return next(spare, None)


def over_examples(kernel: Kernel, axis: int, depth: int, moving: tuple[Path, ...]) -> Any:
    """A jit function that takes `kernel`'s arguments, then `first`, `counts` and `steps`.

    Examples have `depth` indices, up to `counts`. Program i along `axis` runs example `first + i`,
    in row-major order. `steps` has an entry for each pointer at the paths `moving`: by how many
    elements it moves with each index.
    """
    types = tuple(kernel.compiled.src.signature.values())
    return _build(kernel.function, id(kernel.function), types, axis, depth, moving)


# A jit function's own hash is that of its text, which closures share.
@functools.lru_cache(maxsize=1024)
def _build(
    function: Any, _: int, types: tuple[Any, ...], axis: int, depth: int, moving: tuple[Path, ...]
) -> Any:
    scope: dict[str, Any] = {"tl": tl, "_kernel": function}

    def argument(path: Path, declared: Any) -> str:
        text = f"p{path[0]}" + "".join(f"[{index}]" for index in path[1:])
        if path in moving:
            terms = (
                f" + i{level} * steps[{moving.index(path)}][{level}]" for level in range(depth)
            )
            return text + "".join(terms)
        if not any(other[: len(path)] == path for other in moving):
            return text
        items = "".join(f"{argument((*path, i), item)}, " for i, item in enumerate(declared))
        if not hasattr(declared, "_fields"):
            return f"({items})"
        scope[name := f"_Record{len(scope)}"] = type(declared)
        return f"{name}({items})"

    parameters = (f"p{p.num}{_annotation(p, scope)}" for p in function.params)
    name = f"{function.__name__}_mapped"
    lines = [
        f"def {name}({', '.join([*parameters, 'first', 'counts', 'steps'])}):",
        f"    rest = tl.program_id({axis}).to(tl.int64) + first",
        *(
            f"    i{level}, rest = rest % counts[{level}], rest // counts[{level}]"
            for level in reversed(range(depth))
        ),
        f"    _kernel({', '.join(argument((i,), kind) for i, kind in enumerate(types))})\n",
    ]

    def having(test: Callable[[Any], bool]) -> list[int]:
        return [parameter.num for parameter in function.params if test(parameter)]

    decorate = triton.jit(
        do_not_specialize=having(lambda p: p.do_not_specialize),
        do_not_specialize_on_alignment=having(lambda p: p.do_not_specialize_on_alignment),
        debug=function.debug,
    )
    return sources.define("\n".join(lines), name, scope, decorate)


def _annotation(parameter: Any, scope: dict[str, Any]) -> str:
    if not parameter.annotation:
        return ""
    scope[name := f"_Type{parameter.num}"] = parameter._param.annotation
    return f": {name}"
