"""A captured launch's numbers that follow from the sizes of the compiled function's inputs.

Dynamo's own nodes for them would read strides when the graph runs, and a launch is made with the
strides that Dynamo saw. So the launch keeps the expressions, and the graph passes it the sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import TensorPropertySource
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_xla_triton.launch import symbolic


class _Arithmetic(PythonReferenceAnalysis):
    """Works on Python's numbers and on PyTorch's symbolic ones."""

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)


def evaluate(expression: sympy.Expr, sizes: dict[sympy.Symbol, Any]) -> Any:
    return sympy_interp(_Arithmetic, sizes, expression)


def is_size(tx: Any, symbol: sympy.Symbol) -> bool:
    """Otherwise it stands for a number that the function was given."""
    sources = tx.output.shape_env.var_to_sources.get(symbol, [None])
    return any(isinstance(source, TensorPropertySource) for source in sources)


class Formulas:
    """Collects the expressions of one launch, while Dynamo traces it."""

    def __init__(self, tx: Any, tensors: Sequence[torch.Tensor], are_kept: bool) -> None:
        self._tx, self._tensors, self._are_kept = tx, tensors, are_kept
        # Dynamo's input for each size that the expressions use.
        self.inputs: dict[sympy.Symbol, Any] = {}

    def examples(self) -> dict[sympy.Symbol, Any]:
        return {symbol: proxy.node.meta["example_value"] for symbol, proxy in self.inputs.items()}

    def of(self, number: Any) -> Any:
        """Its expression. Failing that, its value, on which the graph is then guarded."""
        if self._are_kept and symbolic.is_symbolic(number):
            expression = number.node.expr
            if self._take_inputs(expression) and self._gives(expression, number):
                return expression
        return symbolic.fixed(number)

    def of_grid_size(self, number: Any) -> Any:
        """After a graph break a size is a plain number, which is tied to its tensor again here."""
        if not (self._are_kept and symbolic.is_symbolic(number)):
            return symbolic.fixed(number)
        sizes = [size for t in self._tensors for size in (*t.shape, t.numel())]
        inputs = self._tx.output.root_tracer.bound_symbols
        values = {}
        for symbol in number.node.expr.free_symbols:
            if not isinstance(inputs.get(symbol), torch.fx.Proxy):
                return symbolic.fixed(number)
            values[symbol] = given = inputs[symbol].node.meta["example_value"]
            if not self._is_size(symbol):
                alike = (size for size in sizes if symbolic.current(size) == given.node.hint)
                # The comparison guards the graph on their being equal.
                values[symbol] = next((size for size in alike if size == given), given)
        tied = self._try(number.node.expr, values)
        return self.of(number if tied is None else tied)

    def _is_size(self, symbol: sympy.Symbol) -> bool:
        return is_size(self._tx, symbol) or any(symbol in free_symbols(t) for t in self._tensors)

    def _take_inputs(self, expression: sympy.Expr) -> bool:
        bound = self._tx.output.root_tracer.bound_symbols
        inputs = {symbol: bound.get(symbol) for symbol in sorted(expression.free_symbols, key=str)}
        if not all(self._is_size(s) and isinstance(p, torch.fx.Proxy) for s, p in inputs.items()):
            return False
        self.inputs |= inputs
        return True

    def _gives(self, expression: sympy.Expr, number: symbolic.Symbolic) -> bool:
        again = self._try(expression, self.examples())
        return type(again) is type(number) and symbolic.current(again) == symbolic.current(number)

    @staticmethod
    def _try(expression: sympy.Expr, sizes: dict[sympy.Symbol, Any]) -> Any:
        """None if it has a function that `evaluate` lacks."""
        try:
            value = evaluate(expression, sizes)
        except (AttributeError, KeyError, NotImplementedError, TypeError, sympy.SympifyError):
            return None
        return None if isinstance(value, sympy.Basic) else value


def evaluator(sizes: dict[sympy.Symbol, Any]) -> Callable[[Any], Any]:
    """Gives an expression's value for these sizes, and anything else as it is."""
    known = functools.cache(lambda expression: evaluate(expression, sizes))
    return lambda value: known(value) if isinstance(value, sympy.Expr) else value
