"""Pickles graphs together with their example values. See Note [Tracing]."""

import io
import pickle
import pkgutil
from typing import Any

import torch
from torch import fx
from torch._prims_common import compute_required_storage_length
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.sym_node import SymNode

from torch_xla_triton.compile.tracing import steps

_KEPT_META = ("val", "recompute", "ac_graph_id")
_SYMBOLIC_TYPES = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


def dumps(value: Any, symbols: set[Any]) -> bytes:
    """`symbols` are those that a process which loads it will have. It may raise anything."""
    stream = io.BytesIO()
    _Pickler(stream, symbols).dump(value)
    return stream.getvalue()


def loads(contents: bytes, mode: FakeTensorMode) -> Any:
    return _Unpickler(io.BytesIO(contents), mode).load()


class _Position(int):
    """Stands for a node among another's arguments."""


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, symbols: set[Any]) -> None:
        super().__init__(stream)
        self._symbols = symbols
        # Pickle writes an object once, so equal descriptions have to be one object.
        self._seen: dict[Any, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        description: tuple[Any, ...]
        if isinstance(value, steps.SYMBOLIC):
            description, numbers = (value.node.pytype, value.node.expr), [value.node.expr]
        elif type(value) is FakeTensor:
            description = (*steps.metadata(value), value.requires_grad)
            numbers = [*description[0], *description[1], description[2]]
        else:
            return None
        if description not in self._seen:
            if any(getattr(number, "free_symbols", set()) - self._symbols for number in numbers):
                raise steps.Opaque("a size that the trace made up")
            self._seen[description] = description
        return self._seen[description]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return _module, _parts(value)
        if isinstance(value, torch._ops.OperatorBase):
            if not steps.is_known_operator(value):
                raise steps.Opaque(f"a call of {value}")
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, torch.Tensor) and not (type(value) is torch.Tensor and value.is_cpu):
            raise steps.Opaque("a constant on a device")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Example values with equal descriptions are one object, which is faster to make."""

    def __init__(self, stream: io.BytesIO, mode: FakeTensorMode) -> None:
        super().__init__(stream)
        self._mode: Any = mode
        self._made: dict[Any, Any] = {}

    def persistent_load(self, description: Any) -> Any:
        if description not in self._made:
            make: Any = self._number if description[0] in _SYMBOLIC_TYPES else self._tensor
            self._made[description] = make(*description)
        return self._made[description]

    def _number(self, kind: type, expression: Any) -> Any:
        return _SYMBOLIC_TYPES[kind](SymNode(expression, self._mode.shape_env, kind, hint=None))

    def _size(self, size: Any) -> Any:
        return size if isinstance(size, int) else self.persistent_load((int, size))

    def _tensor(self, shape: Any, strides: Any, offset: Any, *rest: Any) -> torch.Tensor:
        dtype, device, is_conj, is_neg, requires_grad = rest
        shape, strides = ([*map(self._size, sizes)] for sizes in (shape, strides))
        with self._mode, self._mode.shape_env.suppress_guards():
            if offset == 0:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            else:
                length = compute_required_storage_length(shape, strides, self._size(offset))
                memory = torch.empty(length, dtype=dtype, device=device)
                tensor = memory.as_strided(shape, strides, self._size(offset))
        torch._C._set_conj(tensor, is_conj)
        torch._C._set_neg(tensor, is_neg)
        return tensor.requires_grad_(requires_grad)


def _parts(module: fx.GraphModule) -> tuple[dict[str, Any], list[Any]]:
    positions = {node: _Position(number) for number, node in enumerate(module.graph.nodes)}
    constants = {n.target: getattr(module, n.target) for n in positions if n.op == "get_attr"}
    return constants, [
        (
            *(node.op, node.target, node.name),
            fx.node.map_arg((node.args, node.kwargs), positions.__getitem__),
            {name: node.meta[name] for name in _KEPT_META if name in node.meta},
        )
        for node in positions
    ]


def _module(constants: dict[str, Any], described: list[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    for op, target, name, arguments, meta in described:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda value: nodes[value] if type(value) is _Position else value
        )
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta = meta
    return _LazyGraphModule(constants, graph)
