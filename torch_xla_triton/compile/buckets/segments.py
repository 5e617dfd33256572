"""A run of steps as one node for a whole bucket. See Note [Buckets]."""

import contextlib
import operator
from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_xla_triton.compile import programs
from torch_xla_triton.compile.buckets import steps
from torch_xla_triton.compile.buckets.padded import Dim, Padded
from torch_xla_triton.compile.buckets.sizes import TABLES, Bucket, NoRule, Scope, Symbols
from torch_xla_triton.nodes import Node
from torch_xla_triton.xla import xlac

_MAX_TABLES = 1024


class Form(NamedTuple):
    """All that a `Padded` has beside its tensor."""

    dims: tuple[Dim, ...]
    is_zeroed: bool = False


class Obstacle(Exception):
    """A step that has no rule, or whose rule refuses its arguments."""

    def __init__(self, step: fx.Node) -> None:
        super().__init__(step.format_node())
        self.step = step


def evaluate(step: Any, values: programs.Values) -> Any:
    example = step.meta.get("val")
    if isinstance(example, (*steps.SYMBOLIC, int, float)):
        return steps.size_from(example)
    is_affected = step.target is not operator.getitem and (
        steps.varies([values[source] for source in step.all_input_nodes])
        or steps.has_changing_shape(example)
    )
    if not is_affected:
        with programs.noticing_the_host(step):
            return programs.evaluate(step, values)
    try:
        return steps.take(step, values.__getitem__)
    except Exception as error:
        # If the arguments are wrong, the exact graph will say so.
        raise Obstacle(step) from error


class PaddedSegment:
    """`forms` has those of the inputs that have padding, and gets those of the outputs."""

    def __init__(
        self,
        segment: programs.Segment,
        bucket: Bucket,
        forms: dict[fx.Node, Form],
        zeroed: Set[fx.Node],
        outer: programs.Values,
        true: Symbols,
    ) -> None:
        [self._device] = segment.devices
        # The outputs that are no XLA tensors. A number may be a `Size`.
        self.constants: programs.Values = {}

        def prepared(step: fx.Node, value: Any) -> Any:
            return value.filled(0) if step in zeroed and isinstance(value, Padded) else value

        def function(*tensors: torch.Tensor) -> list[torch.Tensor | None]:
            tables = dict(zip(TABLES, tensors[-len(TABLES) :], strict=True))
            scope = Scope(bucket, self._device, true, tables)
            self._formulas, self._conditions = scope.formulas, scope.conditions
            with scope.entered():
                values = {step: outer.get(step) for step in segment.inputs}
                for step in segment.inputs:
                    if isinstance(example := step.meta.get("val"), steps.SYMBOLIC):
                        values[step] = steps.size_from(example)
                for step, tensor in zip(segment.tensors, tensors, strict=False):
                    value = steps.spoiled(Padded(tensor, *forms[step])) if step in forms else tensor
                    values[step] = prepared(step, value)
                for step in segment.steps:
                    try:
                        values[step] = prepared(step, evaluate(step, values))
                    except NoRule as error:
                        raise Obstacle(step) from error
            for step in segment.outputs:
                if isinstance(result := values[step], Padded):
                    forms[step], values[step] = Form(result.dims, result.is_zeroed), result.tensor
                elif not programs.is_on_xla(result):
                    self.constants[step], values[step] = result, None
            return [values[step] for step in segment.outputs]

        examples = [outer[step] for step in segment.tensors]
        examples += [torch.empty(n, dtype=dtype, device="meta") for dtype, n in TABLES.items()]
        try:
            self._node = Node("padded", function, examples, self._device)
        except (RuntimeError, AssertionError) as error:
            # XLA checks some shapes only once all steps are there.
            raise Obstacle(segment.steps[0]) from error
        self._tables: dict[tuple[int, ...], list[torch.Tensor | None] | None] = {}

    def __call__(self, tensors: list[Any], true: Symbols) -> list[torch.Tensor | None] | None:
        """None if the rules have assumed something that these sizes do not meet."""
        key = tuple(true.values())
        if key not in self._tables:
            if len(self._tables) >= _MAX_TABLES:
                self._tables.clear()
            self._tables[key] = None
            # A number may not fit its table.
            with contextlib.suppress(ArithmeticError, RuntimeError):
                if all(condition(true) for condition in self._conditions):
                    self._tables[key] = [self._table(dtype, true) for dtype in TABLES]
        if (tables := self._tables[key]) is None:
            return None
        uploads: Any = (t if t is None else xlac.upload(t, self._device) for t in tables)
        return self._node([*tensors, *uploads])

    def _table(self, dtype: torch.dtype, true: Symbols) -> torch.Tensor | None:
        """The numbers of one type that the node reads, if any."""
        if not (numbers := [formula(true) for formula in self._formulas[dtype]]):
            return None
        numbers += [0] * (TABLES[dtype] - len(numbers))
        return torch.tensor(numbers, dtype=dtype, device="cpu")
