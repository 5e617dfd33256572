"""Finds the calls of modules that repeat in Dynamo's graph. See Note [Tracing]."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile.tracing import steps
from torch_xla_triton.compile.tracing.copying import Block

# Copying a shorter one would save little.
_FEWEST_STEPS = 8


class _Call(NamedTuple):
    """The steps of one call of a module."""

    body: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    # Equal for calls that take the same steps. None if it cannot be a block.
    signature: Hashable
    inner: list["_Call"]


def gather(module: fx.GraphModule) -> list[Block]:
    """Makes each outermost call that repeats a single step, which calls a `Block`."""
    calls = _calls([step for step in module.graph.nodes if step.op != "placeholder"], depth=0)
    calls += _checkpoints(module.graph)
    counts = Counter(call.signature for call in _all(calls) if call.signature)
    alike = defaultdict(list)
    for call in _outermost(calls, counts):
        alike[call.signature].append(call)

    blocks: list[Block] = []
    # An output of one call may be an input of another.
    replaced: dict[fx.Node, fx.Node] = {}
    for repeated in alike.values():
        if len(repeated) > 1:
            blocks.append(Block(fx.Interpreter(module, graph=_graph_of(repeated[0], replaced))))
            for call in repeated:
                _replace(call, blocks[-1], replaced)
    return blocks


def _calls(body: list[fx.Node], depth: int) -> list[_Call]:
    def caller(step: fx.Node) -> str | None:
        return next(itertools.islice(step.meta.get("nn_module_stack", ()), depth, None), None)

    runs = (list(run) for name, run in itertools.groupby(body, caller) if name is not None)
    return [_call(run, _calls(run, depth + 1)) for run in runs if len(run) >= _FEWEST_STEPS]


def _checkpoints(graph: fx.Graph) -> Iterator[_Call]:
    """Each is a step that fetches a graph, a step that calls it, and one for each result."""
    for step in graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        fetch: Any = step.args[0]
        if len(fetch.users) == 1 and all(user.target is operator.getitem for user in step.users):
            yield _call([fetch, step, *step.users], [], is_checkpoint=True)


def _call(body: list[fx.Node], inner: list[_Call], is_checkpoint: bool = False) -> _Call:
    inside = set(body)
    sources = (source for step in body for source in step.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in inside))
    outputs = [step for step in body if not inside.issuperset(step.users)]
    signature = None
    if _stands_alone(body[is_checkpoint:], inputs, outputs):
        number = {step: position for position, step in enumerate(inputs + body)}.__getitem__
        try:
            signature = *(steps.describe(step, number) for step in body), *map(number, outputs)
        except steps.Opaque:
            signature = None
    return _Call(body, inputs, outputs, signature, inner)


def _value(step: fx.Node) -> Any:
    return step.meta.get("example_value")


def _stands_alone(body: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> bool:
    """Whether all that it does is to make new tensors from its inputs."""
    # A step with no value fetches a graph, or is there for its effect, such as entering autocast.
    values = tree_leaves([_value(step) for step in body])
    if not all(isinstance(value, (torch.Tensor, torch.SymInt, int)) for value in values):
        return False
    if any(step.meta.get("unbacked_bindings") for step in body):
        return False
    given, made = ([_value(step) for step in side] for side in (inputs, outputs))
    if not (
        all(isinstance(value, torch.SymInt) or _is_plain(value) for value in given)
        and all(map(_is_plain, made))
        and not any(map(has_free_unbacked_symbols, given))
    ):
        return False
    old = {value.untyped_storage() for value in given if isinstance(value, torch.Tensor)}
    return 0 < len(made) == len({value.untyped_storage() for value in made} - old)


def _is_plain(value: Any) -> bool:
    is_fake = type(value) is torch._subclasses.FakeTensor
    return is_fake and value.layout == torch.strided and value.is_xla


def _all(calls: list[_Call]) -> Iterator[_Call]:
    for call in calls:
        yield call
        yield from _all(call.inner)


def _outermost(calls: list[_Call], counts: Counter[Hashable]) -> Iterator[_Call]:
    for call in calls:
        yield from [call] if counts[call.signature] > 1 else _outermost(call.inner, counts)


def _graph_of(call: _Call, replaced: dict[fx.Node, fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies = {replaced.get(step, step): graph.placeholder(step.name) for step in call.inputs}
    for step in call.body:
        copies[step] = graph.node_copy(step, copies.__getitem__)
    graph.output([copies[step] for step in call.outputs])
    return graph


def _replace(call: _Call, block: Block, replaced: dict[fx.Node, fx.Node]) -> None:
    graph = call.body[0].graph
    with graph.inserting_before(next(s for s in call.body if s.op != "get_attr")):
        inputs = tuple(replaced.get(step, step) for step in call.inputs)
        results = graph.call_function(block.call, inputs)
        for position, output in enumerate(call.outputs):
            replaced[output] = graph.call_function(operator.getitem, (results, position))
            output.replace_all_uses_with(replaced[output], propagate_meta=True)
    for step in reversed(call.body):
        graph.erase_node(step)
