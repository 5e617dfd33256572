"""Numbers that differ between the calls that share a bucket. See Note [Buckets]."""

import contextlib
import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NoReturn

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from torch_xla_triton.xla import xlac

# A value for each symbol, by its name.
Symbols = Mapping[str, int]
Formula = Callable[[Symbols], Any]

# How many numbers of each type one node can read.
TABLES = {torch.int32: 256, torch.float64: 64}
# A size such as `n % 8` is greatest a little below the capacity of `n`.
_LONGEST_PERIOD = 128


class NoRule(Exception):
    """This call cannot run on padded tensors."""


@functools.lru_cache(maxsize=4096)
def formula_of(expr: sympy.Basic) -> Formula:
    """sympy's own substitution is a hundred times slower."""
    code = compile(PythonPrinter().doprint(expr), "<size>", "eval")
    return functools.partial(eval, code, dict(SYMPY_INTERP))


class Bucket:
    """Each symbol is `fixed`, or has one of the `ranges` (both ends included), or is only data."""

    def __init__(self, fixed: Symbols, ranges: Mapping[str, tuple[int, int]]) -> None:
        self._fixed, self._ranges = fixed, ranges
        self._sizes: dict[sympy.Basic, Any] = {}
        # That each size is within its capacity, which was only found by sampling.
        self.conditions: list[Formula] = []

    def size(self, expr: sympy.Basic) -> Any:
        """A `Size`, or a Python number if `expr` is the same in every call."""
        if expr not in self._sizes:
            fixed = {
                s: sympy.Integer(self._fixed[s.name])
                for s in expr.free_symbols
                if s.name in self._fixed
            }
            own = expr.xreplace(fixed)
            own = sympy.expand(own) if own.is_integer else own
            size = Size(own, self) if own.free_symbols else formula_of(own)({})
            self._sizes[expr] = self._sizes.setdefault(own, size) if own.free_symbols else size
        return self._sizes[expr]

    def capacity_of(self, expr: sympy.Basic) -> int:
        names = [symbol.name for symbol in expr.free_symbols]
        if not (expr.is_integer and self._ranges.keys() >= set(names)):
            raise NoRule(f"a size of {expr}")
        depth = _LONGEST_PERIOD if len(names) == 1 else 1
        samples = (
            {least, *range(max(least, most - depth + 1), most + 1)}
            for least, most in map(self._ranges.__getitem__, names)
        )
        formula, greatest = formula_of(expr), 1
        for values in itertools.product(*samples):
            with contextlib.suppress(ZeroDivisionError):
                greatest = max(greatest, formula(dict(zip(names, values, strict=True))))
        self.conditions.append(lambda true: formula(true) <= greatest)
        return greatest


@functools.lru_cache(maxsize=4096)
def _combined(function: Callable[[Any, Any], Any], first: Any, second: Any) -> sympy.Basic:
    return function(first, second)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        operands = self.expr, other.expr if isinstance(other, Size) else sympy.Integer(other)
        return self.bucket.size(_combined(function, *(operands[::-1] if reflected else operands)))

    return method


class Size:
    """A number that depends on the true sizes. Equal expressions are the same object.

    It has no value while a rule runs, so it cannot be compared or given to an operator.
    """

    def __init__(self, expr: sympy.Basic, bucket: Bucket) -> None:
        self.expr, self.bucket = expr, bucket

    @functools.cached_property
    def capacity(self) -> int:
        return self.bucket.capacity_of(self.expr)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(FloorDiv)

    def __neg__(self) -> "Size":
        return self * -1

    def __bool__(self) -> NoReturn:
        raise NoRule(f"a choice that depends on {self.expr}")

    def __repr__(self) -> str:
        return str(self.expr)


Extent = Size | int


def capacity(size: Extent) -> int:
    """The greatest value that it has in this bucket."""
    return size.capacity if isinstance(size, Size) else size


def true_value(size: Any, true: Symbols) -> Any:
    return formula_of(size.expr)(true) if isinstance(size, Size) else size


class Scope:
    """Where rules get numbers on the device, while they trace one node or take one live step.

    A node reads them from `tables`, which each call fills by `formulas`. A live step has none, and
    uploads each number by itself. `true` are the sizes of the call that is under way.
    """

    def __init__(
        self,
        bucket: Bucket,
        device: torch.device,
        true: Symbols,
        tables: Mapping[torch.dtype, torch.Tensor] | None = None,
    ) -> None:
        self.bucket, self.device = bucket, device
        self._tables, self._true = tables, true
        self.formulas: dict[torch.dtype, list[Formula]] = {dtype: [] for dtype in TABLES}
        # What the rules have assumed about the true sizes.
        self.conditions: list[Formula] = []
        self._shared: dict[Hashable, Any] = {}
        # The results of the current step, as Dynamo worked them out.
        self.example: Any = None

    def read(self, formula: Formula, dtype: torch.dtype) -> torch.Tensor:
        if self._tables is None:
            value = torch.tensor([formula(self._true)], dtype=dtype, device="cpu")
            return xlac.upload(value, self.device)[0]
        formulas = self.formulas[dtype]
        if len(formulas) == TABLES[dtype]:
            raise NoRule("too many different sizes")
        formulas.append(formula)
        return self._tables[dtype][len(formulas) - 1]

    def assume(self, condition: Formula) -> None:
        if self._tables is not None:
            self.conditions.append(condition)
        elif not condition(self._true):
            raise NoRule("these sizes")

    def are_equal_now(self, first: Extent, second: Extent) -> bool:
        """In this call only, so it is a guess about the others, which `require` has to check."""
        return true_value(first, self._true) == true_value(second, self._true)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _scope.set(self)
        try:
            yield
        finally:
            _scope.reset(token)
            self._shared.clear()
            self._tables = None


_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope")
scope = _scope.get


def _applied(function: Callable[..., Any], sizes: tuple[Any, ...]) -> Formula:
    return lambda true: function(*(true_value(size, true) for size in sizes))


def _same(value: Any) -> Any:
    return value


def computed(
    function: Callable[..., Any], *sizes: Any, dtype: torch.dtype = torch.int32
) -> torch.Tensor:
    """`function` of the true `sizes`, as a tensor with no dimensions. The host works it out.

    Calls with the same function object and sizes share one number.
    """
    table = torch.float64 if dtype.is_floating_point else torch.int32

    def make() -> torch.Tensor:
        if any(isinstance(size, Size) for size in sizes):
            return scope().read(_applied(function, sizes), table)
        return torch.full((), function(*sizes), dtype=table, device=scope().device)

    return scope().once((function, sizes, table), make).to(dtype)


def number(size: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """The true value, as a tensor with no dimensions."""
    return computed(_same, size, dtype=dtype)


def require(condition: Callable[..., bool], *sizes: Any) -> None:
    """A call whose true `sizes` do not meet `condition` runs at its exact sizes."""
    if any(isinstance(size, Size) for size in sizes):
        add = functools.partial(scope().assume, _applied(condition, sizes))
        scope().once(("require", condition, sizes), add)
    elif not condition(*sizes):
        raise NoRule("these sizes")


def check_int32(count: int) -> None:
    if count > torch.iinfo(torch.int32).max:
        raise NoRule("positions beyond 32 bits")


def iota(count: int) -> torch.Tensor:
    """0, 1, ... as int32."""
    check_int32(count)
    return scope().once(("iota", count), lambda: xlac.iota([count], number(0)))
