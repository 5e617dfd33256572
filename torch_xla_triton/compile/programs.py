"""Runs an FX graph of ATen operators on lazy tensors, as few nodes as possible.

Most graphs are one node. But some steps have to be *live*, which means that Python takes them on
every call: a library's operator, which may do anything; one that needs the CPU; and one that takes
a number which changes between calls. The steps between them are a node each. All of it still goes
into the same lazy graph.
"""

import contextlib
import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile import (
    moving_slices,
    outdated_tensors,
    partitioning,
    result_layouts,
    strided_steps,
)
from torch_xla_triton.dispatch import argument_checks
from torch_xla_triton.nodes import Node, picker
from torch_xla_triton.tensors import layouts, storage
from torch_xla_triton.xla import graphs, modes

Values = dict[fx.Node, Any]
Traced = tuple[Node, Values, result_layouts.Strides]

_aten = torch.ops.aten
_MAX_NODES = 1024
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Operators with no effect but to add to XLA's graph, and always the same for the same shapes.
_PURE = ("aten::", "prims::", "torch_xla_triton::", "xla::max_pool")
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NeedsTheHost(Exception):
    def __init__(self, step: fx.Node) -> None:
        self.step = step


@contextlib.contextmanager
def noticing_the_host(step: fx.Node) -> Iterator[None]:
    """For a step that a node is tracing, which fails if it reads a value."""
    try:
        yield
    except RuntimeError as error:
        if graphs.REFUSED_EXECUTION in str(error) or graphs.NO_VALUE in str(error):
            raise NeedsTheHost(step) from None
        raise


def is_on_xla(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and storage.is_on_xla(value)


def examples_of(steps: Iterable[fx.Node]) -> list[Any]:
    return tree_leaves([step.meta.get("val") for step in steps])


def evaluate(step: Any, values: Values, everything: Values | None = None) -> Any:
    """`everything` has the graph's inputs, if `values` has only this step's."""
    if step.op == "get_attr":
        return operator.attrgetter(step.target)(step.graph.owning_module)
    args, kwargs = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
    if outdated_tensors.KEY in step.meta:
        with outdated_tensors.refused(step, everything or values):
            return step.target(*args, **kwargs)
    return strided_steps.function_of(step)(*args, **kwargs)


class Program:
    """The first `returned` outputs go to the user. The rest are saved for the backward pass.

    The steps in `views` lead to results that share memory, so they are live.
    """

    def __init__(
        self, module: fx.GraphModule, returned: int = 0, views: Iterable[fx.Node] = ()
    ) -> None:
        # Tells AOTAutograd to pass a list, which a call empties so that saved tensors can be freed.
        self._boxed_call = True
        self._module, self.graph, self.views = module, module.graph, set(views)
        _unpack_at_once(module.graph)
        outdated_tensors.mark(module.graph)
        _write_inputs_directly(module.graph)
        moving_slices.take_in_python(module.graph, except_for=self.views)
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.outputs: Any = module.graph.output_node().args[0]
        self.steps = [
            step for step in module.graph.nodes if step.op in ("call_function", "get_attr")
        ]
        self._live = _live_steps(module.graph) | self.views
        self.returned: list[Any] = list(self.outputs)[:returned]  # type: ignore[arg-type]
        self._parts = self.divide(self.steps)
        # By the operators' modes.
        self._single_nodes: dict[Hashable, _SingleNode] = {}

    def __call__(self, inputs: list[Any]) -> list[Any]:
        key = modes.of_operators()
        if (single := self._single_nodes.get(key)) and len(inputs) == len(self.inputs):
            return single.run(inputs)
        values = dict(zip(self.inputs, inputs, strict=True))
        inputs.clear()
        outputs = self.run(self._parts, values)
        if single := _SingleNode.of(self, self._parts, key):
            self._single_nodes[key] = single
        return outputs

    def run(self, parts: list["fx.Node | Segment"], values: Values) -> list[Any]:
        """Gives the outputs. `values` has those of all steps before `parts`."""
        position = 0
        while position < len(parts):
            part = parts[position]
            try:
                if isinstance(part, fx.Node):
                    values[part] = evaluate(part, values)
                else:
                    part.run(values)
                position += 1
            except NeedsTheHost as obstacle:
                assert isinstance(part, Segment)
                self._live.add(obstacle.step)
                parts[position : position + 1] = self.divide(part.steps)
        return [
            values[output] if isinstance(output, fx.Node) else output for output in self.outputs
        ]

    def divide(
        self, steps: list[fx.Node], also_live: Collection[fx.Node] = ()
    ) -> list["fx.Node | Segment"]:
        def is_live(step: Any) -> bool:
            if step.target is operator.getitem:
                return is_live(step.args[0])
            return step in self._live or step in also_live

        parts: list[fx.Node | Segment] = []
        for are_live, group in itertools.groupby(steps, is_live):
            run = list(group)
            parts += run if are_live else [Segment(run, self.returned)]
        return parts


def _unpack_at_once(graph: fx.Graph) -> None:
    """Keeps each list of results within one part, since a node takes and gives only tensors."""
    for step in graph.find_nodes(op="call_function", target=operator.getitem):
        source: Any = step.args[0]
        if source.op == "call_function":
            source.append(step)


def _write_inputs_directly(graph: fx.Graph) -> None:
    """Replaces the graph's final `copy_` to each changed input with one update of them all."""
    copies = graph.find_nodes(op="call_function", target=_aten.copy_.default)
    targets, values = [], []
    for copy in copies:
        old, new = examples_of(copy.args[:2])
        if not copy.users and is_on_xla(old) and is_on_xla(new) and old.dtype == new.dtype:
            # The value is copied, since the input's next update will overwrite its buffer.
            with graph.inserting_before(max(copy.args[1].next, copies[0])):
                value = graph.call_function(copy_like, (copy.args[1], copy.args[0]))
            value.meta["val"] = new
            targets.append(copy)
            values.append(value)
    if targets:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(storage.update_all, ([copy.args[0] for copy in targets], values))
    for copy in targets:
        graph.erase_node(copy)


def copy_like(value: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return _aten.expand_copy.default(value, target.shape)


def _live_steps(graph: fx.Graph) -> set[fx.Node]:
    sizes = moving_slices.symbols_of_sizes(graph)
    live: set[fx.Node] = set()

    def changes(source: fx.Node) -> bool:
        """Whether it can differ between calls, and cannot be an input of a node."""
        values = examples_of([source])
        if any(
            isinstance(value, _SYMBOLIC) and not free_symbols(value) <= sizes for value in values
        ):
            return True
        is_elsewhere = any(isinstance(v, torch.Tensor) and not is_on_xla(v) for v in values)
        return is_elsewhere and (source.op == "placeholder" or source in live)

    for step in graph.nodes:
        if step.op == "call_function" and (
            not _is_pure(step) or any(map(changes, step.all_input_nodes))
        ):
            live.add(step)
    return live


def _is_pure(step: fx.Node) -> bool:
    target, results = step.target, examples_of([step])
    if not isinstance(target, torch._ops.OpOverload):
        is_arithmetic = all(isinstance(value, (*_SYMBOLIC, int, float)) for value in results)
        functions = operator.getitem, partitioning.behind_barrier, copy_like
        return is_arithmetic or target in functions
    if torch_xla.runtime.is_spmd() and target.name().startswith("torch_xla_triton::attention"):
        return False  # It has to see how its operands are sharded.
    devices = {value.device for value in results if isinstance(value, torch.Tensor)}
    arguments = [v for v in examples_of(step.all_input_nodes) if is_on_xla(v)]
    return (
        target.name().startswith(_PURE)
        and not (target._schema.is_mutable or step.is_impure(impure_random=False))
        and not _reads_values(step)
        and (not devices or all(value.device in devices for value in arguments))
        and not (partitioning.is_random(step) and not any(map(is_on_xla, results)))
    )


def _reads_values(step: Any) -> bool:
    if step.target is _aten.index.Tensor:  # Its tag applies only if an index is a mask.
        indices = examples_of(index for index in step.args[1] if index is not None)
        return any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    return not _READS_VALUES.isdisjoint(step.target.tags)


class Segment:
    """A run of steps that are not live. It is one node for each set of sizes that it is given."""

    def __init__(self, steps: list[fx.Node], returned: Sequence[Any]) -> None:
        self.steps, inside = steps, set(steps)
        sources = (source for step in steps for source in step.all_input_nodes)
        self.inputs = list(dict.fromkeys(source for source in sources if source not in inside))
        self.outputs = [step for step in steps if not inside.issuperset(step.users)]
        self.tensors = [step for step in self.inputs if is_on_xla(step.meta.get("val"))]
        # Without symbols, Dynamo's guards have fixed every size already.
        self._symbolic = [s for s in self.inputs if any(map(has_symbols, examples_of([s])))]
        self.devices = {
            value.device for value in examples_of(steps + self.inputs) if is_on_xla(value)
        }
        # A node's results are row-major, and get CUDA's strides afterwards. Those that are only
        # saved for the backward pass are spared that cost, since no user code sees their strides.
        self.seen_by_python = [
            step
            for step in self.outputs
            if step in returned
            or any(user.op != "output" for user in step.users if user not in inside)
        ]
        self._traced: dict[Hashable, Traced] = {}

    def run(self, values: Values) -> None:
        if len(self.devices) != 1:
            for step in self.steps:
                values[step] = evaluate(step, values)
            return
        sizes = (getattr(values[step], "shape", values[step]) for step in self._symbolic)
        key = modes.of_operators(), *sizes
        if (known := self._traced.get(key)) is None:
            if len(self._traced) >= _MAX_NODES:
                del self._traced[next(iter(self._traced))]
            known = self._traced[key] = self._trace(values)
        node, constants, strides = known
        values.update(zip(self.outputs, node([values[step] for step in self.tensors]), strict=True))
        for step, constant in constants.items():
            values[step] = constant.clone() if isinstance(constant, torch.Tensor) else constant
        for step, own in strides.items():
            values[step] = layouts.like(values[step], own)

    def of_fixed_sizes(self, modes_key: Hashable) -> Traced | None:
        """What an earlier run has traced, if that depends on nothing but the modes."""
        return None if self._symbolic else self._traced.get((modes_key,))

    def _trace(self, outer: Values) -> Traced:
        """Returns the node, the outputs that are not XLA tensors, and the results' strides.

        All three depend only on sizes and settings, so later calls with the same ones reuse them.
        """
        constants: Values = {}
        strides: result_layouts.Strides = {}

        def function(*tensors: torch.Tensor) -> list[torch.Tensor | None]:
            values = {step: outer[step] for step in self.inputs}
            values.update(zip(self.tensors, tensors, strict=True))
            for step in self.steps:
                # Inductor takes more than eager PyTorch, except where it calls the same kernels.
                is_checked = getattr(step.target, "overloadpacket", None) in _PRODUCTS
                with noticing_the_host(step), argument_checks.checking(is_checked):
                    values[step] = evaluate(step, values)
            constants.update((s, values[s]) for s in self.outputs if not is_on_xla(values[s]))
            strides.update(result_layouts.of(self.seen_by_python, outer | values))
            return [None if step in constants else values[step] for step in self.outputs]

        examples = [outer[step] for step in self.tensors]
        [device] = self.devices
        return Node("compiled", function, examples, device), constants, strides


class _SingleNode:
    """The usual program: one node, perhaps with writes to the inputs after it.

    It has hundreds of values, so it keeps them in a list: inputs, results, then literal outputs.
    """

    @classmethod
    def of(cls, program: Program, parts: list[Any], modes_key: Hashable) -> "_SingleNode | None":
        if not (0 < len(parts) <= 2 and isinstance(parts[0], Segment)):
            return None
        segment, *writes = parts
        if any(getattr(step, "target", None) is not storage.update_all for step in writes):
            return None
        traced = segment.of_fixed_sizes(modes_key)
        has_only_tensors = traced is not None and not traced[1]
        return cls(program, segment, writes, traced) if has_only_tensors else None

    def __init__(self, program: Program, segment: Segment, writes: list[Any], traced: Any) -> None:
        self._node, _, strides = traced
        places = {step: i for i, step in enumerate(program.inputs + segment.outputs)}
        self._literals = [each for each in program.outputs if not isinstance(each, fx.Node)]
        later = itertools.count(len(places))
        self._outputs = picker(
            [places[each] if isinstance(each, fx.Node) else next(later) for each in program.outputs]
        )
        self._operands = picker([places[step] for step in segment.tensors])
        self._strides = [(places[step], own) for step, own in strides.items()]
        self._writes = [
            [picker([places[step] for step in steps]) for steps in write.args] for write in writes
        ]

    def run(self, inputs: list[Any]) -> list[Any]:
        values = inputs.copy()
        inputs.clear()
        values += self._node(self._operands(values))
        values += self._literals
        for place, own in self._strides:
            values[place] = layouts.like(values[place], own)
        for targets, news in self._writes:
            storage.update_all(list(targets(values)), list(news(values)))
        return list(self._outputs(values))


def has_symbols(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, *_SYMBOLIC)) and bool(free_symbols(value))
