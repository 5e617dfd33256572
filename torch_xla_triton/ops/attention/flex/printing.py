"""Writes the steps of `Mods` as Triton functions.

An exported program holds the steps, so only numbers and the tables' texts reach the source.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import triton.language as tl
from triton.language.extra import libdevice

from torch_xla_triton.kernel import sources
from torch_xla_triton.ops.attention.flex import elements
from torch_xla_triton.ops.attention.flex.mods import INPUTS, KEY, SCORE, UPSTREAM, Mods

TYPES = ("int1", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "left_shift": "<<", "right_shift": ">>"}
_IN_LIBDEVICE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "floor", "ceil", "trunc"),
)
# By ATen's names. An operation's operands have the type of its result, unless that is a boolean.
_ON_ANY = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (COMPARISONS | _SIGNS).items()},
    "cast": "{0}.to({type})",
    "where": "tl.where({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}
_ON_INTEGERS = _ON_ANY | {
    **{f"bitwise_{name}": f"{{0}} {sign} {{1}}" for name, sign in _BITWISE.items()},
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    "bitwise_not": "~{0}",
    "trunc_divide": "{0} // {1}",
    "floor_divide": "elements.floor_divide({0}, {1})",
    "fmod": "{0} % {1}",
    "remainder": "elements.like_divisor({0} % {1}, {1})",
    "pow": "libdevice.llrint(libdevice.pow({0}.to(tl.float64), {1}.to(tl.float64))).to({type})",
}
_ON_FLOATS = _ON_ANY | {
    **{name: f"libdevice.{name}({{0}})" for name in _IN_LIBDEVICE},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("pow", "fmod", "atan2")},
    "round": "libdevice.rint({0})",
    "div": "libdevice.div_rn({0}, {1})",
    "trunc_divide": "libdevice.trunc(libdevice.div_rn({0}, {1}))",
    "floor_divide": "elements.floor_divide_floats({0}, {1})",
    "remainder": "elements.like_divisor(libdevice.fmod({0}, {1}), {1})",
    "reciprocal": "libdevice.rcp_rn({0})",
    "sigmoid": "1 / (1 + libdevice.exp(-{0}))",
    "round_to_float16": "{0}.to(tl.float16).to(tl.float32)",
    "round_to_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
}
# A quotient of positions may be rounded to an index, so it has to be exact. One of scores need not.
_ON_SCORES = _ON_FLOATS | {"div": "{0} / {1}", "reciprocal": "1 / {0}"}
OPERATIONS = frozenset(_ON_INTEGERS | _ON_FLOATS)

_POSITIONS = "v1, v2, v3, v4, captured"


class Functions(NamedTuple):
    """Each is None if it would do nothing. `positions` are the batch, head, queries and keys."""

    # (scores, *positions, captured)
    score_mod: Any
    # (*positions, captured)
    mask_mod: Any
    # (scores, *positions, captured, upstream), which gives the gradient of the scores.
    score_gradient: Any
    # (scores, *positions, captured, upstream, is_shown, grads), which adds to `grads`.
    captured_gradients: Any


def in_type(number: Any, type: str) -> bool | int | float:
    """As PyTorch converts a Python number."""
    if type == "int1":
        return bool(number)
    if type.startswith("float"):
        return float(number)
    bits = getattr(tl, type).primitive_bitwidth
    lowest = 0 if type == "uint8" else -(1 << bits - 1)
    return (int(number) - lowest) % (1 << bits) + lowest


def _tuple(numbers: Iterable[int]) -> str:
    return f"({''.join(f'v{number:d}, ' for number in numbers)})"


def _indices(mods: Mods, load: int) -> str:
    """With a flag for each: whether it may count from the end, which a position never does."""
    indices = mods.steps[load].operands
    return f"{_tuple(indices)}, {sum((each > KEY) << i for i, each in enumerate(indices))}"


def _expression(mods: Mods, number: int) -> str:
    step = mods.steps[number]
    if step.type not in TYPES or step.operation not in {*OPERATIONS, "constant", "load"}:
        raise ValueError(f"flex_attention does not know the step {step}")
    type = f"tl.{step.type}"
    if step.operation == "constant":
        value = in_type(step.value, step.type)
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full([], {text}, {type})"
    if step.operation == "load":
        return f"elements.load(captured[{step.value:d}], {_indices(mods, number)}).to({type})"
    table = _ON_INTEGERS
    if step.type.startswith("float"):
        table = (
            _ON_FLOATS if {SCORE, UPSTREAM}.isdisjoint(mods.needed_for([number])) else _ON_SCORES
        )
    return table[step.operation].format(*(f"v{each:d}" for each in step.operands), type=type)


def _statements(mods: Mods, results: Iterable[int]) -> Iterator[str]:
    for number in mods.needed_for(results):
        if number >= len(INPUTS):
            yield f"v{number:d} = {_expression(mods, number)}"


def _returning(mods: Mods, result: int, parameters: str) -> Any:
    return _function(parameters, (*_statements(mods, [result]), f"return v{result:d}"))


@functools.lru_cache(maxsize=1024)
def _function(parameters: str, statements: tuple[str, ...]) -> Any:
    rest = f"({parameters}):\n" + "".join(f"    {statement}\n" for statement in statements)
    name = f"mod_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
    scope = {"__name__": __name__, "tl": tl, "libdevice": libdevice, "elements": elements}
    return sources.define(f"def {name}{rest}", name, scope)


def functions_of(mods: Mods) -> Functions:
    score_mod = mask_mod = score_gradient = captured_gradients = None
    if mods.score != SCORE:
        score_mod = _returning(mods, mods.score, f"v0, {_POSITIONS}")
    if mods.mask is not None:
        mask_mod = _returning(mods, mods.mask, _POSITIONS)
    if mods.score_grad is not None and mods.score_grad != UPSTREAM:
        score_gradient = _returning(mods, mods.score_grad, f"v0, {_POSITIONS}, v5")
    if mods.load_grads:
        statements = [*_statements(mods, (each for pair in mods.load_grads for each in pair))]
        for load, grad in mods.load_grads:
            target = f"grads[{mods.learned.index(mods.steps[load].value)}]"
            statements.append(f"elements.add({target}, {_indices(mods, load)}, v{grad:d}, shown)")
        captured_gradients = _function(f"v0, {_POSITIONS}, v5, shown, grads", tuple(statements))
    return Functions(score_mod, mask_mod, score_gradient, captured_gradients)
