"""A function of tensors as a single lazy node.

Note [Nodes]

torch_xla traces every operator anew in every step, at 10 to 100 µs each. A node is traced once, on
placeholders, and lowered to an HLO computation. From then on, calling it adds one call of that
computation to the lazy graph, whatever its size. XLA inlines the call, so it still fuses across
the node's edges, and the step is still one execution.

The function must be pure: it may not change its inputs, or read a value on the host. Its Python
numbers become constants, so a number that changes must come in a tensor.

`as_node` is for our own operations, so nothing in it is checked on the device. See Note [Checks].
"""

import contextlib
import functools
import gc
import operator
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.dispatch import argument_checks
from torch_xla_triton.launch.tables import contents
from torch_xla_triton.tensors import positions, storage
from torch_xla_triton.xla import checks, counters, graphs, modes, proto, random_state, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.locking import exclusive

Function = Callable[..., Any]
Edit = Callable[[Any], None]
Results = list[torch.Tensor | None]

_MAX_NODES = 4096
# The nodes of `as_node` and `as_update`, each with whether it gives one tensor and not a sequence.
_nodes: dict[Hashable, tuple["Node", bool]] = {}


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, which is quicker than a loop, but with a sequence for any number of items."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


class Node:
    """`function(*tensors)`, which gives a sequence of tensors and Nones. See Note [Nodes]."""

    def __init__(
        self,
        name: str,
        function: Function,
        examples: Sequence[torch.Tensor],
        device: torch.device,
        *,
        edit: Edit | None = None,
    ) -> None:
        """`edit` may change the HloModuleProto."""
        counters.add("TritonNodeTracings")
        self._device = device
        with _isolated(device):
            module, self.sources, is_absent, self.draws = _trace(name, function, examples, device)
        if edit is not None:
            edit(parsed := proto.Module.FromString(module))
            module = parsed.SerializeToString()
        self._absent = [position for position, absent in enumerate(is_absent) if absent]
        self._count = len(is_absent)
        self.needs_key = any(type(s) is int and s == len(examples) for s in self.sources)
        self.computation = xlac.computation_from_proto(name, module)
        types = [_type_name(example) for example in examples] + ["s64"]
        self._type_names = tuple(
            types[source] if isinstance(source, int) else xlac.element_type(source)
            for source in self.sources
        )
        # Tensors that the function has captured go after its inputs, so they count from the end.
        self._captured = [source for source in self.sources if type(source) is not int]
        places = iter(range(-len(self._captured), 0))
        self._pick = picker([s if type(s) is int else next(places) for s in self.sources])

    def with_key(self, inputs: Sequence[torch.Tensor], calls: int = 1) -> list[torch.Tensor]:
        """The list that `sources` indexes: `inputs`, then any key of Note [Random numbers]."""
        if not (self.draws or self.needs_key):
            return list(inputs)
        return [*inputs, random_state.next_key(self._device, calls * self.draws)]

    def _operands(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.draws or self.needs_key or self._captured:
            inputs = self.with_key(inputs) + self._captured
        return self._pick(inputs)

    def update(self, inputs: Sequence[torch.Tensor], targets: list[torch.Tensor]) -> None:
        """Writes the results to `targets` in place, which spares making a tensor of each."""
        xlac.lazy_graph.update(self.computation, self._type_names, self._operands(inputs), targets)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Results:
        operands = self._operands(inputs)
        results: Any = xlac.apply_computation(self.computation, self._type_names, operands)
        for position in self._absent:
            results.insert(position, None)
        del results[self._count :]  # Drops the extra result that `_trace` may have added.
        return results


def _type_name(tensor: torch.Tensor) -> str:
    return ELEMENT_TYPES[tensor.dtype].name


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Hides the caller's modes, and afterwards frees all tensors that depend on placeholders."""
    with (
        exclusive,
        dispatch.as_in_a_new_thread(),
        storage.deferring(),
        argument_checks.checking(False),
        graphs.default_device(device),
        graphs.numbers_as_constants(),
        positions.mode(positions.Mode.FIXED),
        graphs.tracing_only(),
        contents.reported_to(_refuse_tables),
    ):
        # While the collector is off, all new objects stay in its youngest generation.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with checks.apart():
                yield
        except BaseException as error:
            _forget_local_variables(error)
            raise
        finally:
            gc.collect(0)
            if was_collecting:
                gc.enable()


def _refuse_tables(launch: Any, _: contents.Contents) -> None:
    """A node cannot write to the tensors that a table names, or follow their later values."""
    problem = "takes a table of pointers, so it cannot be in the body of a scan or a while_loop."
    raise NotImplementedError(launch.kernel.describe(problem))


def _forget_local_variables(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _trace(
    name: str, function: Function, examples: Sequence[torch.Tensor], device: torch.device
) -> tuple[bytes, list[Any], list[bool], int]:
    inputs = [graphs.placeholder(example.shape, _type_name(example)) for example in examples]
    root = graphs.placeholder((), "s64")
    with random_state.drawing_from(random_state.Stream(device, 0, root)) as stream:
        # Reading a placeholder would abort the process. Reading a copy of one raises.
        results = function(*(tensor.clone() for tensor in inputs))
    values = [_in_its_own_type(storage.unwrap(r)) for r in results if r is not None]
    values = checks.after(checks.assertions(), values)
    module, sources = graphs.lower(name, values, [*inputs, root]) if values else (b"", [])
    if not sources:
        # torch_xla takes a node's device from its first operand, so there has to be one.
        anchor = xlac.upload(
            torch.zeros(1, device="cpu"), values[0].device if values else torch.device("xla")
        )
        module, sources = graphs.lower(name, [*values, anchor], [])
    return module, sources, [result is None for result in results], stream.count


def _in_its_own_type(value: torch.Tensor) -> torch.Tensor:
    """A node's results take their dtypes from their XLA types. See `xlac.convert`."""
    name = _type_name(value)
    return value if xlac.element_type(value) == name else xlac.convert(value, name)


def as_node(function: Function, edit: Edit | None = None) -> Function:
    """Makes `function` one node for each signature of its calls on XLA tensors.

    Its arguments are tensors, hashable values, and lists or tuples of those. It gives a tensor, or
    a flat sequence of tensors and Nones. On other tensors it is simply called.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        signature, tensors = _tensors.signature_of((args, tuple(kwargs.values())))
        if not storage.is_on_xla(tensors[0]) or storage.is_traced(tensors[0]):
            return function(*args, **kwargs)
        node, is_single = _node_for(function, args, kwargs, signature, tensors, edit)
        results = node(tensors)
        return results[0] if is_single else tuple(results)

    return wrapper


def as_update(function: Function) -> Callable[..., None]:
    """`as_node` for XLA tensors only, whose results are written in place.

    Each call takes the list of tensors to write, and then the arguments of `function`.
    """

    @functools.wraps(function)
    def wrapper(targets: list[torch.Tensor], *args: Any) -> None:
        signature, tensors = _tensors.signature_of(args)
        node, _ = _node_for(function, args, {}, signature, tensors)
        node.update(tensors, targets)

    return wrapper


def _node_for(
    function: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    signature: Hashable,
    tensors: list[torch.Tensor],
    edit: Edit | None = None,
) -> tuple[Node, bool]:
    key = function, signature, tuple(kwargs), tensors[0].get_device(), modes.of_operators()
    if (known := _nodes.get(key)) is not None:
        return known
    is_single = False

    def flat(*inputs: torch.Tensor) -> Results:
        nonlocal is_single
        positional, named = _with_tensors((args, tuple(kwargs.values())), iter(inputs))
        with checks.off():
            result = function(*positional, **dict(zip(kwargs, named, strict=True)))
        is_single = isinstance(result, torch.Tensor)
        return [result] if is_single else result

    if len(_nodes) >= _MAX_NODES:
        _nodes.clear()
    name = function.__name__.strip("_").replace(".", "_")
    known = _nodes[key] = Node(name, flat, tensors, tensors[0].device, edit=edit), is_single
    return known


def _with_tensors(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if not isinstance(value, list | tuple):
        return value
    items = [_with_tensors(item, tensors) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
