"""Traces a block's first call, and copies that trace for its other calls. See Note [Tracing].

AOTAutograd's tensors are functional wrappers of fake tensors. While it builds a graph, its tracer
knows the node of each fake tensor. The copies go straight into that graph, so it comes out as flat
as if every call had been traced.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun
from torch._higher_order_ops import wrap
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes

from torch_xla_triton.compile.tracing import steps
from torch_xla_triton.ops import library
from torch_xla_triton.xla import counters, modes

Tensors = Sequence[torch.Tensor | None]
# For each node of a trace, its counterpart in one call.
Counterparts = dict[fx.Node, fx.Node]
# The partitioner saves what passes from one checkpoint to another with a greater number.
_CHECKPOINT = "ac_graph_id"


def _tracer() -> Any:
    """None in AOTAutograd's first run, which builds no graph."""
    mode = proxy_tensor.get_proxy_mode()
    return mode and mode.tracer


def _node_of(fake: torch.Tensor | None) -> Any:
    tracer = _tracer()
    if tracer is None or fake is None:
        return None
    return proxy_tensor.get_proxy_slot(fake, tracer).proxy.node


def _nodes_of(values: Sequence[Any]) -> list[Any]:
    return [_node_of(from_fun(value)) for value in values if isinstance(value, torch.Tensor)]


def _tensor_for(node: Any, like: torch.Tensor) -> torch.Tensor:
    """A new tensor that stands for `node`, with no history."""
    tracer = _tracer()
    with _disable_current_modes():
        fake: Any = proxy_tensor.snapshot_fake(like)
        if tracer is not None:
            proxy_tensor.track_tensor(fake, fx.Proxy(node, tracer), constant=None, tracer=tracer)
    return to_fun(fake)


def _key(values: Sequence[Any]) -> Hashable:
    """Equal for calls that would trace alike."""
    nodes = _nodes_of(values)
    described = (
        (steps.metadata(from_fun(value)), value.requires_grad)
        if isinstance(value, torch.Tensor)
        else steps.expression(value)
        for value in values
    )
    return _tracer(), *modes.of_python().values(), *map(nodes.index, nodes), *described


def _is_shared(node: fx.Node) -> bool:
    """A size is the same in every call, so the copies use the first one's."""
    return node.op == "get_attr" or isinstance(node.meta.get("val"), steps.SYMBOLIC)


class _Trace:
    """The nodes that `work` adds to the graph."""

    def __init__(self, inputs: Sequence[Any], work: Callable[[], Tensors]) -> None:
        self._inputs, tracer = _nodes_of(inputs), _tracer()
        last = tracer and next(iter(reversed(tracer.graph.nodes)))
        self.results = work()
        self._fakes = [from_fun(result) for result in self.results]
        self._outputs = list(map(_node_of, self._fakes))
        self._steps: list[tuple[fx.Node, Any]] = []
        while last is not None and (last := last.next).op != "root":
            if last.meta.get("unbacked_bindings"):
                raise steps.Opaque("a size that depends on values")
            if not _is_shared(last):
                self._steps.append((last, (last.args, last.kwargs)))
        self._is_used = False

    def repeat(self, inputs: Sequence[Any], counterparts: Counterparts) -> Tensors:
        """The first call takes over the trace's own nodes. It adds to `counterparts`."""

        def counterpart(node: Any) -> Any:
            is_kept = node is None or (_is_shared(node) and node not in counterparts)
            return node if is_kept else counterparts[node]

        checkpoint = next(wrap.uid)
        counterparts.update(zip(self._inputs, _nodes_of(inputs), strict=True))
        for node, arguments in self._steps:
            args, kwargs = fx.node.map_arg(arguments, counterpart)
            if self._is_used:
                copy = node.graph.create_node(node.op, node.target, args, kwargs)
                copy.meta = dict(node.meta)
                if _CHECKPOINT in copy.meta:
                    copy.meta[_CHECKPOINT] = checkpoint
            else:
                copy, node.args, node.kwargs = node, args, kwargs
            counterparts[node] = copy
        self._is_used = True
        return [
            None if fake is None else _tensor_for(counterpart(node), fake)
            for node, fake in zip(self._outputs, self._fakes, strict=True)
        ]


def _leaves_of(result: torch.Tensor) -> set[int]:
    """The ids of the tensors that its backward pass reaches."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class _Template:
    """A block's forward trace for one kind of call, and its backward trace for each of tangents."""

    def __init__(self, run: Callable[..., Tensors], args: Sequence[Any]) -> None:
        self._args = [self._leaf(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        before = list(map(from_fun, self._args))
        self.forward = _Trace(self._args, lambda: run(*self._args))
        if any(from_fun(arg) is not old for arg, old in zip(self._args, before, strict=True)):
            raise steps.Opaque("a write to an input")
        self._backward: dict[Hashable, _Trace] = {}
        results: Any = self.forward.results
        reached = [_leaves_of(result) for result in results if result.requires_grad]
        self._always_reached = [all(id(arg) in each for each in reached) for arg in self._args]

    def suits(self, args: Sequence[Any]) -> bool:
        """A copy ties every result to every input, so the backward pass goes on through them all.

        An `autograd.Function` that it should not have reached would turn its None into zeros.
        """
        pairs = zip(args, self._always_reached, strict=True)
        return all(is_reached or getattr(arg, "grad_fn", None) is None for arg, is_reached in pairs)

    @staticmethod
    def _leaf(tensor: torch.Tensor) -> torch.Tensor:
        fake = from_fun(tensor)
        return _tensor_for(_node_of(fake), fake).requires_grad_(tensor.requires_grad)

    def backward(self, tangents: Tensors) -> _Trace:
        if (key := _key(tangents)) not in self._backward:
            self._backward[key] = _Trace(tangents, functools.partial(self._gradients, tangents))
        return self._backward[key]

    def _gradients(self, tangents: Tensors) -> Tensors:
        pairs = [p for p in zip(self.forward.results, tangents, strict=True) if p[1] is not None]
        wanted = [getattr(arg, "requires_grad", False) for arg in self._args]
        if not pairs:
            return [None] * len(wanted)
        results, given = zip(*pairs, strict=True)
        leaves = [arg for arg, is_wanted in zip(self._args, wanted, strict=True) if is_wanted]
        found = iter(
            torch.autograd.grad(results, leaves, given, retain_graph=True, allow_unused=True)
        )
        return [next(found) if is_wanted else None for is_wanted in wanted]


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, template: _Template, *args: Any) -> Any:
        ctx.template, ctx.counterparts = template, {}
        ctx.set_materialize_grads(False)
        results = template.forward.repeat(args, ctx.counterparts)
        pairs: Any = zip(results, template.forward.results, strict=True)
        ctx.mark_non_differentiable(*(result for result, own in pairs if not own.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        return None, *ctx.template.backward(tangents).repeat(tangents, dict(ctx.counterparts))


class Block:
    """Steps of Dynamo's graph that occur several times."""

    def __init__(self, interpreter: fx.Interpreter) -> None:
        self._run = interpreter.run
        self._templates: dict[Hashable, _Template] = {}
        self.is_copied = True

    def call(self, *args: Any) -> Tensors:
        are_plain = all(type(arg) in (FunctionalTensor, torch.SymInt, int) for arg in args)
        if not (self.is_copied and are_plain) or library.is_under_torch_func():
            return self._run(*args)
        try:
            if (key := _key(args)) not in self._templates:
                self._templates[key] = _Template(self._run, args)
            elif _tracer() is not None:
                counters.add("TritonCopiedTraces")
            if not self._templates[key].suits(args):
                raise steps.Opaque("a result that does not follow from all inputs")
        except Exception:
            if _tracer() is not None:
                raise  # Its nodes are in the graph already.
            # It writes to an input, for one. The template had inputs of its own.
            self.is_copied = False
            return self._run(*args)
        return _Repeated.apply(self._templates[key], *args)

    def forget(self) -> None:
        self._templates.clear()
