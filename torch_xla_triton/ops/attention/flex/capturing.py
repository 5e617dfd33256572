"""Splits Dynamo's graph of a mod into what is the same for every score, and what is not."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_xla_triton.ops.attention.flex.mods import Unfusable


class SplitGraph:
    """The graph's first `count` inputs are the score, if it takes one, and the four positions."""

    def __init__(self, module: fx.GraphModule, count: int) -> None:
        self._module = module
        placeholders = module.graph.find_nodes(op="placeholder")
        self.inputs, self._buffers = placeholders[:count], placeholders[count:]
        self.result = module.graph.output_node()
        self.varying: list[fx.Node] = []
        self._fixed: list[fx.Node] = []
        varies = set(self.inputs)
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                is_fixed = varies.isdisjoint(node.all_input_nodes)
                (self._fixed if is_fixed else self.varying).append(node)
                varies.update([] if is_fixed else [node])
        sources = (each for node in (*self.varying, self.result) for each in node.all_input_nodes)
        self.captured = list(dict.fromkeys(each for each in sources if each not in varies))

    def capture(self, buffers: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        """The values of `captured`. `buffers` are the graph's other inputs."""
        values = dict(zip(self._buffers, buffers, strict=True))
        for node in self._fixed:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._module)  # type: ignore[arg-type]
            else:
                values[node] = call(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        return [_as_tensor(values[node], device) for node in self.captured]


def split(module: fx.GraphModule, count: int) -> SplitGraph:
    # Dynamo may edit a graph after its first call, so the nodes are part of the key.
    return _split(module, count, tuple(module.graph.nodes))


@functools.lru_cache(maxsize=256)
def _split(module: fx.GraphModule, count: int, nodes: tuple[fx.Node, ...]) -> SplitGraph:
    return SplitGraph(module, count)


def call(node: Any, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if node.op != "call_function":
        raise Unfusable(f"a mod calls the module {node.target}")
    return node.target(*args, **kwargs)


def _as_tensor(value: Any, device: torch.device) -> torch.Tensor:
    """A number that is no constant of the graph may change, so the kernels load it."""
    if isinstance(value, float | torch.SymFloat):
        # Most other operations make Dynamo specialize on a float.
        zero: Any = torch.zeros((), dtype=torch.float32, device="cpu")
        return (zero + value).to(device)
    if isinstance(value, bool | torch.SymBool):
        return torch.full((), bool(value), device=device)
    if isinstance(value, int | torch.SymInt):
        return torch.full((), value, dtype=torch.int64, device=device)  # type: ignore[arg-type]
    if not isinstance(value, torch.Tensor):
        raise Unfusable(f"a mod takes a {type(value).__name__}")
    if value.device != device and value.ndim:
        raise Unfusable(f"a mod takes a tensor on {value.device}")
    return value.to(device)
