"""Compiles for changing lengths from the first call, if its batch shows that they will change.

Dynamo compiles for the first call's sizes, and again with a symbol once one has changed. A job on
text would so trace its model twice, and XLA would compile an exact graph for a single step.

A batch that is padded to its longest row gives itself away: its mask has a full row and a shorter
one, and its length is not a number that anyone would choose. That length gets a symbol at once. If
the second call has the same length after all, it compiles the exact graph as usual.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame

from torch_xla_triton import _tensors
from torch_xla_triton.compile.buckets import checkpoints, ladder, program
from torch_xla_triton.launch import symbolic
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters

# A length that someone has chosen is short, or a multiple of one of these.
_SHORTEST, _ROUND = 32, (32, 50)
_MARK = "_dynamo_weak_dynamic_indices"

Path = tuple[Any, ...]


def _batched(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """The XLA tensors among a frame's arguments that could have a length, and where each is."""
    if type(value) is torch.Tensor:
        if storage.is_lazy(value) and value.dim() > 1:
            yield path, value
    elif type(value) in (dict, list, tuple) and len(path) < 3:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _batched(item, (*path, key))


def _is_padded_to_longest(tensor: torch.Tensor) -> bool:
    length = tensor.shape[1]
    if tensor.dim() != 2 or length < _SHORTEST or any(length % n == 0 for n in _ROUND):
        return False
    # Only a value that the host has anyway. See Note [Known values].
    if (mask := _tensors.known_value(tensor)) is None:
        return False
    rows = mask.tolist()
    counts = [row.count(1) for row in rows]
    expected = ([1] * count + [0] * (length - count) for count in counts)
    return min(counts, default=0) < max(counts, default=0) == length and all(
        row in (own, own[::-1]) for row, own in zip(rows, expected, strict=True)
    )


@contextlib.contextmanager
def _with_symbols(tensors: list[torch.Tensor]) -> Iterator[None]:
    unmarked = {id(tensor): tensor for tensor in tensors if not hasattr(tensor, _MARK)}.values()
    for tensor in unmarked:
        setattr(tensor, _MARK, {1})
    token = ladder.expects_other_sizes.set(True)
    try:
        yield
    finally:
        ladder.expects_other_sizes.reset(token)
        for tensor in unmarked:
            delattr(tensor, _MARK)


class _Confirmation:
    """A guard that fails until a call has another length than the first, if it may fail."""

    def __init__(self, path: Path, length: int, function: int | None) -> None:
        self._path, self._length, self._has_changed = path, length, False
        self._function = function

    def __call__(self, arguments: Any) -> bool:
        if not self._has_changed:
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                mask = functools.reduce(lambda value, key: value[key], self._path, arguments)
                self._has_changed = mask.shape[1] != self._length
        return self._has_changed or not _may_compile_again() or self._is_recomputed()

    def _is_recomputed(self) -> bool:
        first = checkpoints.first_pass(self._function)
        return first is not None and first.plan is not None


def _may_compile_again() -> bool:
    """A program may forbid that after its first call."""
    is_forbidden = eval_frame._stance.stance in ("fail_on_recompile", "eager_on_recompile")
    return not (is_forbidden or torch._dynamo.config.error_on_recompile)


@patch(convert_frame, "_compile", cause=__doc__)
def expect_other_lengths(compile_frame: Function) -> Function:
    def wrapper(code: Any, scope: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        options["skip"] = options.get("skip", 0) + 1
        is_first = options["compile_id"].frame_compile_id == 0
        tensors = dict(_batched(arguments)) if is_first and symbolic.allowed.get() else {}
        path = next((path for path in tensors if _is_padded_to_longest(tensors[path])), None)
        if path is None or not (
            torch._dynamo.config.assume_static_by_default and program.may_pad()
        ):
            return compile_frame(code, scope, arguments, *rest, **options)

        shape = tensors[path].shape
        builtins, closure, compiler, _, *others = rest
        try:
            with _with_symbols([each for each in tensors.values() if each.shape[:2] == shape]):
                # As one graph, so that a symbol never costs a graph break.
                result = compile_frame(
                    code, scope, arguments, builtins, closure, compiler, True, *others, **options
                )
        except Exception:
            logging.getLogger(__name__).debug("It compiles for its first length.", exc_info=True)
        else:
            if result.guarded_code is not None:
                counters.add("TritonExpectedLengths")
                guards = result.guarded_code.guard_manager.root
                confirmation = _Confirmation(path, shape[1], options["compile_id"].frame_id)
                guards.add_lambda_guard(confirmation, ["False  # Same length."])
            return result
        return compile_frame(code, scope, arguments, *rest, **options)

    return wrapper
