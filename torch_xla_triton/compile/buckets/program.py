"""Runs a forward or a backward graph in a bucket, or else exactly. See Note [Buckets]."""

import logging
import sys
from collections.abc import Hashable, Iterable
from typing import Any, cast

import sympy
import torch
import torch_xla
from torch import fx
from torch._dynamo.compiled_autograd import AutogradCompilerInstance

from torch_xla_triton.compile import programs
from torch_xla_triton.compile.buckets import checkpoints, edges, steps
from torch_xla_triton.compile.buckets.calls import Call, Outline, Plan
from torch_xla_triton.compile.buckets.ladder import (
    Capacities,
    Ladder,
    Origin,
    note_backward_pass,
)
from torch_xla_triton.compile.buckets.segments import Obstacle
from torch_xla_triton.compile.buckets.sizes import Bucket, Symbols
from torch_xla_triton.compile.buckets.steady_graphs import Counted, current_function
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.runtime import options
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters, modes, xlac

SETTING = "TORCH_XLA_TRITON_BUCKETS"
_MAX_PLANS = 256

_has_met_compiled_autograd = False
_log = logging.getLogger(__name__)
_count_padded = counters.adder("TritonPaddedCalls")
_count_exact = counters.adder("TritonExactCalls")


class _Ticket(int):
    """Takes the place of a size that the forward pass saves, and tells the backward pass more."""

    plan: Plan
    true: Symbols


def _report(step: fx.Node) -> None:
    counters.add(f"TritonNoPaddingRule::{steps.name_of(step)}")
    _log.debug("%s cannot run on padded tensors.", step.format_node(), exc_info=True)


def _symbols_of_shapes(graph: fx.Graph) -> dict[sympy.Symbol, Any]:
    """Each with its ShapeEnv."""
    return {
        symbol: size.node.shape_env
        for example in programs.examples_of(graph.nodes)
        if isinstance(example, torch.Tensor)
        for size in cast(Any, example.shape)
        if isinstance(size, torch.SymInt)
        for symbol in size.node.expr.free_symbols
    }


def _sources(inputs: Iterable[fx.Node]) -> dict[str, list[tuple[int, int | None]]]:
    """Where each symbol is among the inputs: a position, and a dimension if that is a tensor."""
    sources: dict[str, list[tuple[int, int | None]]] = {}
    for position, step in enumerate(inputs):
        example = step.meta.get("val")
        sizes = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                sources.setdefault(size.node.expr.name, []).append((position, dim))
    return sources


def forward(program: programs.Program, origin: Origin) -> Any:
    symbols = _symbols_of_shapes(program.graph)
    return Counted(_Forward(program, symbols, origin) if symbols else program, bool(symbols))


def backward(program: programs.Program) -> Any:
    note_backward_pass()
    numbers = [i for i, step in enumerate(program.inputs) if not torch.is_tensor(_example(step))]
    return _Backward(program, numbers) if numbers else program


class _Forward:
    def __init__(
        self, program: programs.Program, symbols: dict[sympy.Symbol, Any], origin: Origin
    ) -> None:
        self._boxed_call = True
        self._program, self._function = program, current_function()
        self._sources = _sources(program.inputs)
        # Of each symbol in a shape, the least and the greatest value that Dynamo's guards allow.
        self._ranges = {
            symbol.name: (max(int(max(own.lower, 0)), 0), int(min(own.upper, sys.maxsize)))
            for symbol, shapes in sorted(symbols.items(), key=lambda item: item[0].name)
            for own in [shapes.var_to_range[symbol]]
        }
        limits = {name: most for name, (_, most) in self._ranges.items()}
        self._ladder = Ladder(
            program.graph, limits, origin, program.returned == list(program.outputs)
        )
        saved = range(len(program.returned), len(program.outputs))
        examples = {i: _example(program.outputs[i]) for i in saved}
        self._saved = [program.outputs[i] for i in saved if torch.is_tensor(examples[i])]
        self._ticket_position = next(
            (i for i in saved if isinstance(examples[i], torch.SymInt)), None
        )
        self._outline: Outline | None = None
        self._plans: dict[Hashable, Plan] = {}
        # Sizes that depend on values have no source.
        self._is_possible = self._sources.keys() >= self._ranges.keys() and (
            self._ticket_position is not None or not any(map(steps.has_symbolic_shape, self._saved))
        )

    def __call__(self, inputs: list[Any]) -> list[Any]:
        true = {
            name: inputs[position] if dim is None else inputs[position].shape[dim]
            for name, [(position, dim), *_] in self._sources.items()
        }
        if checkpoints.is_recomputing():
            plan = checkpoints.first_plan(self._function, self, true)
        else:
            plan = self._choose(inputs, true) if self._is_possible and may_pad() else None
        if plan is None:
            _count_exact()
            return self._program(inputs)
        if self._outline is None:
            self._outline = Outline(self._program, self._sources.keys())
        call = Call(self._outline, plan, true, dict(zip(self._program.inputs, inputs, strict=True)))
        inputs.clear()
        if not _run(call):
            self._ladder.refuse(tuple(call.true[name] for name in self._ranges))
            return call.finish_exactly()
        checkpoints.note(self._function, checkpoints.Note(self, plan, true))
        results = call.results()
        if self._ticket_position is not None:
            ticket = results[self._ticket_position] = _Ticket(results[self._ticket_position])
            ticket.plan, ticket.true = call.plan, call.true
            call.plan.saved = self._saved
        return results

    def _choose(self, inputs: list[Any], true: Symbols) -> Plan | None:
        sizes = tuple(true[name] for name in self._ranges)
        given = tuple(self._capacity_in(inputs, name) for name in self._ranges)
        capacities = self._ladder.choose(sizes, given)
        if capacities is None:
            return None
        fixed = tuple(size for size, own in zip(sizes, capacities, strict=True) if own is None)
        key = modes.of_operators(), steps.is_poisoning, capacities, fixed
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[key] = Plan(self._bucket(capacities, true))
        has_no_backward = any(later.is_refused for later in plan.following.values())
        return None if plan.is_refused or has_no_backward else plan

    def _capacity_in(self, inputs: list[Any], name: str) -> int | None:
        """That of an input which another graph has left padded."""
        for position, dim in self._sources[name]:
            if dim is not None and (padded := edges.padded_value(inputs[position])) is not None:
                return padded.shape[dim]
        return None

    def _bucket(self, capacities: Capacities, true: Symbols) -> Bucket:
        pairs = list(zip(self._ranges, capacities, strict=True))
        fixed = {name: true[name] for name, own in pairs if own is None}
        return Bucket(fixed, {name: (self._ranges[name][0], own) for name, own in pairs if own})


class _Backward:
    def __init__(self, program: programs.Program, numbers: list[int]) -> None:
        """`numbers` are the positions of the inputs that may be a ticket."""
        self._boxed_call = True
        self._program, self._numbers = program, numbers
        # The saved tensors come first, and then the gradients of the results.
        self._tensors = [step for step in program.inputs if torch.is_tensor(step.meta.get("val"))]
        self._outline: Outline | None = None

    def __call__(self, inputs: list[Any]) -> list[Any]:
        note_backward_pass()
        position = next((i for i in self._numbers if type(inputs[i]) is _Ticket), None)
        if position is None:
            return self._program(inputs)
        ticket = inputs[position]
        if self._outline is None:
            self._outline = Outline(self._program, ticket.true.keys())
        earlier = ticket.plan
        if (plan := earlier.following.get(modes.of_operators())) is None:
            plan = earlier.following[modes.of_operators()] = Plan(earlier.bucket)
            pairs = zip(self._tensors, earlier.saved, strict=False)
            plan.forms = {own: earlier.forms[step] for own, step in pairs if step in earlier.forms}
        values = dict(zip(self._program.inputs, inputs, strict=True))
        values[self._program.inputs[position]] = int(ticket)
        inputs.clear()
        call = Call(self._outline, plan, ticket.true, values, self._tensors[: len(earlier.saved)])
        if not plan.is_refused and _run(call):
            return call.results()
        return call.finish_exactly()


def _example(output: Any) -> Any:
    return output.meta.get("val") if isinstance(output, fx.Node) else None


def may_pad() -> bool:
    """Shardings, a recorded step and compiled autograd all go by the true shapes."""
    return (
        options.flag(SETTING, default=True)
        and xlac.may_execute()
        and not torch_xla.runtime.is_spmd()
        and not (torch._dynamo.config.compiled_autograd or _has_met_compiled_autograd)
    )


@patch(AutogradCompilerInstance, "proxy_call_aot_backward")
def refuse_padded_tensors(copy_backward_graph: Function) -> Function:
    """Compiled autograd copies a backward graph, and would run it on padding with no rules."""

    def wrapper(
        self: Any, inputs: Any, proxies: Any, saved: Any, own: Any, ctx: Any, *rest: Any
    ) -> Any:
        global _has_met_compiled_autograd
        _has_met_compiled_autograd |= any(map(storage.is_on_xla, saved))
        if any(type(number) is _Ticket for number in ctx.symints):
            raise RuntimeError(
                "Compiled autograd cannot follow a forward pass that ran at rounded-up sizes. Set"
                f" torch._dynamo.config.compiled_autograd before that pass, or {SETTING}=off."
            )
        return copy_backward_graph(self, inputs, proxies, saved, own, ctx, *rest)

    return wrapper


def _run(call: Call) -> bool:
    """False if the rest of the call has to run exactly."""
    try:
        is_done = call.run()
    except Obstacle as obstacle:
        _report(obstacle.step)
        call.plan.is_refused, is_done = True, False
    _count_padded() if is_done else _count_exact()
    return is_done
