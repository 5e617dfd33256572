"""Runs the mods and their gradient on stand-ins, and notes each operator as a step.

The stand-ins are meta tensors with no dimensions. So PyTorch itself promotes the types, breaks
operators into simpler ones and differentiates them.
"""

import functools
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dynamo import compiled_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_xla_triton.ops.attention.flex import capturing, printing
from torch_xla_triton.ops.attention.flex.mods import INPUTS, Mods, Step, Unfusable

_META = torch.device("meta")
_TYPES = {
    torch.bool: "int1",
    **{getattr(torch, name): name for name in printing.TYPES if name != "int1"},
    **dict.fromkeys((torch.float16, torch.bfloat16), "float32"),
}
_ROUNDINGS = {torch.float16: "round_to_float16", torch.bfloat16: "round_to_bfloat16"}
_COPIES = ("_to_copy", "clone", "alias", "detach", "lift_fresh", "view", "expand", "_unsafe_view")
_FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
# These take their value last.
_FULLS = ("full", "full_like", "new_full", "scalar_tensor", "fill", "copy")
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
_SYNONYMS = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    **{f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
}
_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum"), "bitwise_or"),
    **dict.fromkeys(("mul", "minimum"), "bitwise_and"),
}
_SMALL_POWERS = range(1, 9)


class Captured(NamedTuple):
    """All that the steps depend on, of a captured tensor."""

    dtype: torch.dtype
    rank: int
    needs_gradient: bool


class _Element(NamedTuple):
    """A captured tensor, of which some dimensions are still to be indexed."""

    position: int
    indices: tuple[int, ...]


def _type_of(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unfusable(f"a mod computes in {dtype}")
    return _TYPES[dtype]


class _Recorder(TorchDispatchMode):
    def __init__(self, captured: Sequence[Captured]) -> None:
        super().__init__()
        self.steps = list(INPUTS)
        # Each load that needs a gradient, and its stand-in.
        self.learned: list[tuple[int, torch.Tensor]] = []
        self._captured = captured
        # By storage, since autograd saves aliases, and an operator may write in place.
        self._held: dict[torch.UntypedStorage, int] = {}
        self._read_only: set[torch.UntypedStorage] = set()
        self._decomposing: set[Any] = set()

    def stand_in(self, number: int, dtype: torch.dtype) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty((), dtype=dtype, device=_META)
        self._held[tensor.untyped_storage()] = number
        self._read_only.add(tensor.untyped_storage())
        return tensor

    def _add(self, *fields: Any) -> int:
        self.steps.append(Step(*fields))
        return len(self.steps) - 1

    def number_of(self, value: Any, type: str) -> int:
        """The step that gives a stand-in or a Python number, in `type`."""
        if not isinstance(value, torch.Tensor):
            return self._add("constant", type, (), printing.in_type(value, type))
        if not value.is_meta:
            return self.number_of(value.item(), type)
        number = self._held[value.untyped_storage()]
        return number if self.steps[number].type == type else self._add("cast", type, (number,))

    def run(self, graph: capturing.SplitGraph, inputs: Sequence[Any], first_captured: int) -> Any:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for position, node in enumerate(graph.captured, first_captured):
            values[node] = self._indexed(_Element(position, ()), [])
        for node in graph.varying:
            arguments = tree_map_only(torch.device, lambda _: _META, (node.args, node.kwargs))
            args, kwargs = fx.map_arg(arguments, values.__getitem__)
            if node.target is operator.getitem and isinstance(args[0], _Element):
                indices = args[1] if type(args[1]) in (tuple, list) else [args[1]]
                values[node] = self._indexed(args[0], indices)
            elif any(isinstance(values[each], _Element) for each in node.all_input_nodes):
                raise Unfusable(f"a mod gives more than one element to {node.name}")
            else:
                values[node] = self._call(node, args, kwargs)
        [result] = tree_leaves(fx.map_arg(graph.result.args, values.__getitem__))
        return result

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if getattr(node.target, "__name__", node.target) in ("clamp", "clip"):
            # One bound may have become a tensor, and PyTorch takes no mixture.
            def as_tensor(bound: Any) -> torch.Tensor:
                return torch.full((), bound, dtype=torch.result_type(args[0], bound), device=_META)

            if sum(map(torch.is_tensor, (*args, *kwargs.values()))) > 1:
                args, kwargs = tree_map_only((int, float), as_tensor, (args, kwargs))
        return capturing.call(node, args, kwargs)

    def _indexed(self, element: _Element, indices: Sequence[Any]) -> _Element | torch.Tensor:
        numbers = (*element.indices, *map(self._index, indices))
        dtype, rank, needs_gradient = self._captured[element.position]
        if len(numbers) < rank:
            return element._replace(indices=numbers)
        load = self._add("load", _type_of(dtype), numbers, element.position)
        # As in Inductor's kernels, what is computed from 16 bits is not rounded to them again.
        loaded = self.stand_in(load, torch.float32 if dtype in _ROUNDINGS else dtype)
        if needs_gradient:
            self.learned.append((load, loaded.requires_grad_()))
        return loaded

    def _index(self, index: Any) -> int:
        if type(index) is int:
            return self.number_of(index, "int64")
        if getattr(index, "dtype", None) not in (torch.int32, torch.int64):
            raise Unfusable(f"a mod indexes with {index}")
        return self.number_of(index, _type_of(index.dtype))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prims":
            return self._decomposed(op, op.impl_aten, args, kwargs)
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            raise Unfusable(f"a mod calls {op}")
        if op._can_decompose():
            return self._decomposed(op, op.decompose, args, kwargs)
        name = op._opname
        if name == "isnan":
            return self._decomposed(op, lambda x: x != x, args, kwargs)
        if op._schema.is_mutable:
            if not name.endswith("_") or args[0].untyped_storage() in self._read_only:
                raise Unfusable(f"a mod writes to its input with {op}")
            name = name.replace("__i", "__") if name.endswith("__") else name[:-1]
        if name in (*_COPIES, *_FILLS, *_FULLS) or _SYNONYMS.get(name, name) in printing.OPERATIONS:
            result = op(*args, **kwargs)
            if result.ndim or not result.is_meta:
                raise Unfusable(f"a mod makes more than one element with {op}")
            self._held[result.untyped_storage()] = self._step(name, args, kwargs, result.dtype)
            return result
        if op._schema.is_mutable:
            with self:
                return args[0].copy_(getattr(torch.ops.aten, name)(*args, **kwargs))
        return self._decomposed(op, decomposition_table.get(op), args, kwargs)

    def _decomposed(self, op: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if function is None or op in self._decomposing:
            raise Unfusable(f"a mod calls {op}")
        self._decomposing.add(op)
        with self:
            result = function(*args, **kwargs)
        self._decomposing.remove(op)
        return result

    def _step(self, name: str, args: Any, kwargs: Any, dtype: torch.dtype) -> int:
        type = _type_of(dtype)
        if name in _COPIES:
            number = self.number_of(args[0], type)
            is_narrowed = dtype in _ROUNDINGS and args[0].dtype != dtype
            return self._add(_ROUNDINGS[dtype], type, (number,)) if is_narrowed else number
        if name in _FILLS:
            return self.number_of(_FILLS[name], type)
        if name in _FULLS:
            return self.number_of(args[1 if name == "copy" else -1], type)
        if name == "where":
            branches = (self.number_of(each, type) for each in args[1:])
            return self._add(name, type, (self.number_of(args[0], "int1"), *branches))
        if name in printing.COMPARISONS:
            common = self._compared_as(*args)
            return self._add(name, type, tuple(self.number_of(each, common) for each in args))
        return self._arithmetic(name, args, kwargs, type)

    def _compared_as(self, first: torch.Tensor, second: Any) -> str:
        common = torch.result_type(first, second)
        is_beyond = type(second) is int and not (common.is_floating_point or 0 <= second < 128)
        if is_beyond and not (common == torch.int32 and abs(second) < 2**31):
            return "int64"
        return _type_of(common)

    def _arithmetic(self, name: str, args: Any, kwargs: Any, type: str) -> int:
        options = dict(kwargs)
        if name in ("add", "sub") and len(args) == 3:
            *args, options["alpha"] = args
        if name == "pow" and not torch.is_tensor(args[1]) and args[1] in _SMALL_POWERS:
            factors = [self.number_of(args[0], type)] * int(args[1])
            return functools.reduce(lambda *pair: self._add("mul", type, pair), factors)
        operands = [self.number_of(each, type) for each in args]
        if (alpha := options.pop("alpha", 1)) != 1:
            operands[1] = self._add("mul", type, (operands[1], self.number_of(alpha, type)))
        if name == "div":
            name = _DIVISIONS[options.pop("rounding_mode", None)]
        if options:
            raise Unfusable(f"a mod calls {name} with {', '.join(options)}")
        name = _SYNONYMS.get(name, name)
        name = _ON_BOOLEANS.get(name, name) if type == "int1" else name
        return self._add(name, type, tuple(operands))


def _record(
    score_mod: capturing.SplitGraph,
    mask_mod: capturing.SplitGraph,
    captured: Sequence[Captured],
    with_gradients: bool,
) -> Mods:
    recorder = _Recorder(captured)
    score, *positions, upstream = (
        recorder.stand_in(number, getattr(torch, step.type)) for number, step in enumerate(INPUTS)
    )
    score.requires_grad_(with_gradients)
    with recorder, torch.autograd.set_detect_anomaly(False):
        modified = recorder.run(score_mod, [score.clone(), *positions], 0).float()
        new_score = recorder.number_of(modified, "float32")
        loads = list(recorder.learned)
        grads: Sequence[Any] = [None] * (1 + len(loads))
        if modified.requires_grad:
            sources = [score, *(loaded for _, loaded in loads)]
            grads = torch.autograd.grad(modified, sources, upstream, allow_unused=True)
        mask = recorder.number_of(
            recorder.run(mask_mod, positions, len(score_mod.captured)), "int1"
        )

    score_grad = recorder.number_of(0 if grads[0] is None else grads[0], "float32")
    load_grads = tuple(
        (load, recorder.number_of(grad, recorder.steps[load].type))
        for (load, _), grad in zip(loads, grads[1:], strict=True)
        if grad is not None
    )
    shows_all = recorder.steps[mask] == Step("constant", "int1", (), True)
    return Mods(
        tuple(recorder.steps),
        new_score,
        None if shows_all else mask,
        score_grad if with_gradients else None,
        load_grads,
    )


@functools.lru_cache(maxsize=256)
def record(
    score_mod: capturing.SplitGraph,
    mask_mod: capturing.SplitGraph,
    captured: tuple[Captured, ...],
    with_gradients: bool,
) -> Mods:
    """`captured` describes the tensors of `score_mod`, and then those of `mask_mod`."""
    # A new thread has none of the caller's modes, autocast or hooks for saved tensors.
    with compiled_autograd._disable(), ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_record, score_mod, mask_mod, captured, with_gradients).result()
        except Unfusable:
            raise
        except Exception as error:
            # If the fault is the mod's own, the unfused form reports it in the usual way.
            raise Unfusable(f"a mod does not run on scalars: {error}") from error
