"""One call of a graph in a bucket: its nodes, and the live steps between. See Note [Buckets]."""

import operator
from collections.abc import Iterable, Set
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from torch_xla_triton.compile import programs
from torch_xla_triton.compile.buckets import edges, segments, steps
from torch_xla_triton.compile.buckets.padded import Padded, capacity_of, has_padding, size_of
from torch_xla_triton.compile.buckets.segments import Form, Obstacle, PaddedSegment
from torch_xla_triton.compile.buckets.sizes import Bucket, NoRule, Scope, Symbols, true_value
from torch_xla_triton.tensors import storage

_MAX_CHECKED = 1 << 14


def _is_on_host(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and not storage.is_on_xla(example)


class Outline:
    """How a graph runs in any bucket. `symbols` are those whose true values a call has."""

    def __init__(self, program: programs.Program, symbols: Set[str]) -> None:
        self.program, self.symbols = program, symbols
        # A CPU tensor that follows from the sizes cannot be a constant of a bucket's node.
        self.live: set[fx.Node] = set()
        for step in program.steps:
            if any(map(_is_on_host, programs.examples_of([step]))) and (
                step in self.live
                or any(
                    map(programs.has_symbols, programs.examples_of([step, *step.all_input_nodes]))
                )
            ):
                self.live |= {step, *step.users}
        self.parts = program.divide(program.steps, self.live)
        self.zeroed = steps.to_be_zeroed(program.graph)
        self.shaped = {step for step in program.graph.nodes if steps.has_symbolic_shape(step)}
        self._orders: dict[fx.Node, list[int] | None] = {}

    def order_of(self, step: fx.Node) -> list[int] | None:
        if step not in self._orders:
            self._orders[step] = edges.memory_order(step.meta["val"])
        return self._orders[step]


class Plan:
    """What is known of a graph in one bucket."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        # Of the values outside the nodes that have padding.
        self.forms: dict[fx.Node, Form] = {}
        # Each with its outputs whose dimensions are not in row-major order.
        self.nodes: dict[programs.Segment, tuple[PaddedSegment, list[fx.Node]]] = {}
        self.is_refused = False
        # Of a forward graph: its saved tensors, and the backward graph's plan under each mode.
        self.saved: list[fx.Node] = []
        self.following: dict[int, Plan] = {}
        self._checked: dict[tuple[int, ...], int] = {}

    def suits(self, true: Symbols) -> bool:
        """Whether every size that has been met so far is within its capacity."""
        key, conditions = tuple(true.values()), self.bucket.conditions
        if not all(condition(true) for condition in conditions[self._checked.get(key, 0) :]):
            return False
        if len(self._checked) >= _MAX_CHECKED:
            self._checked.clear()
        self._checked[key] = len(conditions)
        return True


class Call:
    """`values` are the graph's inputs, of which those in `padded` have their capacities already."""

    def __init__(
        self,
        outline: Outline,
        plan: Plan,
        true: Symbols,
        values: programs.Values,
        padded: Iterable[fx.Node] = (),
    ) -> None:
        self._outline, self.plan, self.true = outline, plan, true
        # A tensor whose size changes is in either or both. All else is the same in both, and is
        # only in `_values`.
        self._values = values
        self._padded = {step: values.pop(step) for step in padded if step in plan.forms}
        self._position = 0

    def run(self) -> bool:
        """False if these true sizes do not suit the bucket."""
        parts = self._outline.parts
        while self._position < len(parts):
            part = parts[self._position]
            try:
                if not (self._take(part) if isinstance(part, fx.Node) else self._run_node(part)):
                    return False
                self._position += 1
            except programs.NeedsTheHost as obstacle:
                assert isinstance(part, programs.Segment)
                self._outline.live.add(obstacle.step)
                divided = self._outline.program.divide(part.steps, self._outline.live)
                parts[self._position : self._position + 1] = divided
            except NoRule as error:
                raise Obstacle(part if isinstance(part, fx.Node) else part.steps[0]) from error
        return True

    def results(self) -> list[Any]:
        """Saved tensors stay padded."""
        program = self._outline.program
        saved = program.outputs[len(program.returned) :]
        return [self._trimmed(step) for step in program.returned] + [
            self._in_bucket(step) if step in self._outline.shaped else self._values.get(step, step)
            for step in saved
        ]

    def finish_exactly(self) -> list[Any]:
        program, parts = self._outline.program, self._outline.parts[self._position :]
        for step in self._padded.keys() & self.plan.forms.keys():
            self._trimmed(step)
        return program.run(parts, self._values)

    def _in_bucket(self, step: fx.Node) -> Any:
        """Its value with padding, if it is a tensor that has any in this bucket."""
        if step in self._padded:
            return self._padded[step]
        value, bucket = self._values[step], self.plan.bucket
        if not programs.is_on_xla(value):
            return value
        if step not in self.plan.forms:
            shape = step.meta["val"].shape
            dims = tuple((n if isinstance(n, int) else bucket.size(n.node.expr),) for n in shape)
            if not any(map(has_padding, dims)):
                return value
            self.plan.forms[step] = Form(dims)
        shape = list(map(capacity_of, self.plan.forms[step].dims))
        padded = self._padded[step] = edges.pad(value, shape)
        return padded

    def _trimmed(self, step: Any) -> Any:
        """Its value at the true sizes."""
        if not isinstance(step, fx.Node):
            return step
        if step not in self._values:
            tensor, dims = self._padded[step], self.plan.forms[step].dims
            if any(len(dim) > 1 for dim in dims):
                with Scope(self.plan.bucket, tensor.device, self.true).entered():
                    tensor = Padded(tensor, dims).plain().tensor
            shape = [true_value(size_of(dim), self.true) for dim in dims]
            self._values[step] = edges.trim(tensor, shape, self._outline.order_of(step))
        return self._values[step]

    def _run_node(self, segment: programs.Segment) -> bool:
        outline, plan, values = self._outline, self.plan, self._values
        if len(segment.devices) != 1:
            if segment.devices:
                raise NoRule("several devices")
            return all(map(self._take, segment.steps))
        tensors = [
            self._in_bucket(s) if s in outline.shaped else values[s] for s in segment.tensors
        ]
        if segment not in plan.nodes:
            outer = values | dict(zip(segment.tensors, tensors, strict=True))
            node = PaddedSegment(segment, plan.bucket, plan.forms, outline.zeroed, outer, self.true)
            others = plan.forms | node.constants
            bare = (step for step in segment.seen_by_python if step not in others)
            plan.nodes[segment] = node, [step for step in bare if outline.order_of(step)]
        node, permuted = plan.nodes[segment]
        if not plan.suits(self.true) or (results := node(tensors, self.true)) is None:
            return False
        for step, result in zip(segment.outputs, results, strict=True):
            (self._padded if step in plan.forms else values)[step] = result
        for step, constant in node.constants.items():
            is_tensor = isinstance(constant, torch.Tensor)
            values[step] = constant.clone() if is_tensor else true_value(constant, self.true)
        for step in permuted:
            values[step] = edges.lay_out(values[step], outline.order_of(step))
        return True

    def _take(self, step: Any) -> bool:
        """A live step. It needs no rule if it does not compute with a padded tensor."""
        example, sources = step.meta.get("val"), step.all_input_nodes
        if self._is_known(example):
            self._values[step] = true_value(self.plan.bucket.size(example.node.expr), self.true)
            return True
        if step.target is operator.getitem and step.args[0] not in self._values:
            self._store(step, self._padded[step.args[0]][step.args[1]])
            return True
        on_xla = [x for x in programs.examples_of([*sources, step]) if programs.is_on_xla(x)]
        if not self._needs_rule(step):
            values = {source: self._trimmed(source) for source in sources}
            self._values[step] = programs.evaluate(step, values, self._values)
            return True
        with Scope(self.plan.bucket, on_xla[0].device, self.true).entered():
            result = segments.evaluate(step, {source: self._operand(source) for source in sources})
        if not self.plan.suits(self.true):
            return False
        self._store(step, result)
        return True

    def _is_known(self, example: Any) -> bool:
        return isinstance(example, steps.SYMBOLIC) and self._outline.symbols >= {
            symbol.name for symbol in free_symbols(example)
        }

    def _needs_rule(self, step: Any) -> bool:
        if step in self._outline.program.views or step.target in (
            storage.update_all,
            operator.getitem,
        ):
            return False
        results = programs.examples_of([step])
        if step.target is torch.ops.aten._to_copy.default:
            [source] = programs.examples_of(step.args[:1])
            if source.device != results[0].device:
                return False
        shaped = [each for each in (step, *step.all_input_nodes) if each in self._outline.shaped]
        with Scope(self.plan.bucket, torch.device("cpu"), self.true).entered():
            return steps.has_changing_shape(
                list(filter(programs.is_on_xla, programs.examples_of(shaped)))
            )

    def _operand(self, step: fx.Node) -> Any:
        example = step.meta.get("val")
        if self._is_known(example):
            return steps.size_from(example)
        if step not in self._outline.shaped:
            return self._values[step]
        if _is_on_host(example) and steps.has_changing_shape(example):
            raise NoRule("a CPU tensor whose size changes")
        value = self._in_bucket(step)
        return (
            steps.spoiled(Padded(value, *self.plan.forms[step])) if step in self._padded else value
        )

    def _store(self, step: fx.Node, value: Any) -> None:
        if isinstance(value, Padded):
            self.plan.forms[step], self._padded[step] = Form(value.dims), value.tensor
        else:
            (self._padded if steps.varies(value) else self._values)[step] = value
