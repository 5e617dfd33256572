"""Takes one step of an FX graph on padded tensors, by its operator's rule. See Note [Buckets]."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile import partitioning
from torch_xla_triton.compile.buckets.padded import Padded, size_of
from torch_xla_triton.compile.buckets.sizes import Extent, NoRule, Size, number, scope
from torch_xla_triton.dispatch import assertions
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import checks

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The name under which the rule for all of PyTorch's pointwise operators is declared.
POINTWISE = "pointwise"

is_poisoning = False


class Rule(NamedTuple):
    function: Function
    zeroed: Sequence[int] | Callable[[fx.Node], Sequence[int]]
    checked: bool


_rules: dict[Any, Rule] = {}


def rule(
    names: str | Function,
    zeroed: Sequence[int] | Callable[[fx.Node], Sequence[int]] = (),
    checked: bool = False,
) -> Callable[[Function], Function]:
    """Declares `function(operator, *args, **kwargs)` for operators such as "sum sum.dim_IntList".

    It is called if an argument or a result has a size that changes. It gives each result as a
    `Padded`, or as a bare tensor whose dimensions are plain. Any exception means that this call has
    no rule.

    `zeroed` are the positions of arguments whose padding the rule fills with zeros. That is then
    done where they are made, so that XLA fuses it there and all their users share it.

    What the operator `asserts` is checked first, on the real elements, and nothing in the rule is.
    With `checked` it is the other way round, and the rule has to make its padding valid.
    """

    def declare(function: Function) -> Function:
        for name in names.split() if isinstance(names, str) else [names]:
            assert name not in _rules, f"{name} has two rules"
            _rules[name] = Rule(function, zeroed, checked)
        return function

    return declare


def name_of(step: Any) -> str:
    if isinstance(step.target, torch._ops.OpOverload):
        return step.target.name().removeprefix("aten::")
    return getattr(step.target, "__name__", str(step.target))


def rule_of(step: Any) -> Rule | None:
    if not isinstance(step.target, torch._ops.OpOverload):
        return _rules.get(step.target)
    if own := _rules.get(name_of(step)):
        return own
    is_pointwise = (
        torch.Tag.pointwise in step.target.tags
        and torch.Tag.data_dependent_output not in step.target.tags
        and not (step.target._schema.is_mutable or partitioning.is_random(step))
    )
    return _rules[POINTWISE] if is_pointwise else None


def named(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names, with the defaults."""
    arguments = op._schema.arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return defaults | {each.name: arg for each, arg in zip(arguments, args, strict=False)} | kwargs


def size_from(given: Any) -> Any:
    """A number of Dynamo's, as a `Size` or a Python number."""
    return scope().bucket.size(given.node.expr) if isinstance(given, SYMBOLIC) else given


def result_shape(position: int | None = None) -> list[Extent]:
    """The true shape of the current step's result, or of one of its several."""
    example = scope().example
    return list(map(size_from, (example if position is None else example[position]).shape))


def varies(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(varies, value))
    return isinstance(value, Padded | Size)


def has_changing_shape(example: Any) -> bool:
    return any(
        isinstance(tensor, torch.Tensor) and varies(list(map(size_from, tensor.shape)))
        for tensor in (example if isinstance(example, list | tuple) else [example])
    )


def take(step: Any, value_of: Callable[[fx.Node], Any]) -> Any:
    """The step's result, in which only tensors that have padding are `Padded`."""
    found = rule_of(step)
    if found is None:
        raise NoRule

    def operand(source: fx.Node) -> Any:
        value = value_of(source)
        is_bare = isinstance(value, torch.Tensor) and storage.is_on_xla(value)
        return Padded.of(value) if is_bare else value

    args, kwargs = fx.node.map_arg((step.args, step.kwargs), operand)
    scope().example = example = step.meta.get("val")
    if name_of(step) in assertions.declared and not found.checked:
        args, kwargs = assertions.with_checks(name_of(step), require_of_real, args, kwargs)
    with contextlib.nullcontext() if found.checked else checks.off():
        return _checked(found.function(step.target, *args, **kwargs), example)


def require_of_real(wanted: checks.Range) -> Any:
    """`checks.require` for `Padded` tensors and `Size`s."""
    values, low, high, message, ignored, _, _ = wanted
    if not isinstance(values, Padded):
        raise NoRule("values on the CPU")
    low, high, ignored = (number(n) if isinstance(n, Size) else n for n in (low, high, ignored))
    is_real = values.is_real().expand(values.tensor.shape) if values.padded_axes() else None
    bare = checks.Range(values.tensor, low, high, message, ignored, is_real, wanted.carrier.tensor)
    return wanted.carrier.like(checks.require(bare), wanted.carrier.is_zeroed)


def _checked(result: Any, example: Any) -> Any:
    """With the true sizes that Dynamo worked out. A call in which they differ runs exactly."""
    if isinstance(result, list | tuple):
        return [_checked(*pair) for pair in zip(result, example, strict=True)]
    if result is None or example is None:
        return None
    shape = list(map(size_from, example.shape))
    if not isinstance(result, Padded):
        if not varies(shape) and (0 in shape or not result.numel()):
            return result  # Statistics that were not asked for have no agreed shape.
        result = Padded.of(result, shape)
    for axis, (dim, size) in enumerate(zip(result.dims, shape, strict=True)):
        if size_of(dim) != size:
            result = result.arranged(axis, (size,))
    return spoiled(result) if result.padded_axes() else result.tensor


def spoiled(value: Padded) -> Padded:
    """Under `poisoned`, with the worst values in its padding."""
    if not is_poisoning or value.is_zeroed:
        return value
    if value.dtype.is_floating_point or value.dtype.is_complex:
        return value.filled(torch.nan)
    return value.filled(True if value.dtype == torch.bool else torch.iinfo(value.dtype).max - 2)


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """For tests: all padding holds NaN or a huge integer after every step, so that a leak shows."""
    global is_poisoning
    before, is_poisoning = is_poisoning, True
    try:
        yield
    finally:
        is_poisoning = before


def has_symbolic_shape(step: fx.Node) -> bool:
    """Whether one of its results has a size that may change."""
    return any(
        isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        for example in tree_leaves(step.meta.get("val"))
        if isinstance(example, torch.Tensor)
        for size in example.shape
    )


def _only_moves(step: Any) -> bool:
    return step.op == "call_function" and name_of(step) in (
        *("view", "_unsafe_view", "t", "transpose.int", "permute", "unsqueeze", "expand"),
        *("alias", "detach", "clone"),
    )


def is_saved(step: Any) -> bool:
    """Whether the graph gives it out, or something that it is a view of."""
    if any(user.op == "output" for user in step.users):
        return True
    return _only_moves(step) and is_saved(step.args[0])


def to_be_zeroed(graph: fx.Graph) -> set[fx.Node]:
    """The steps that make what rules want `zeroed`."""
    makers = set()
    for step in graph.nodes:
        if step.op == "call_function" and step.target is not operator.getitem:
            zeroed = found.zeroed if (found := rule_of(step)) else ()
            for position in zeroed(step) if callable(zeroed) else zeroed:
                maker = step.args[position] if position < len(step.args) else None
                while isinstance(maker, fx.Node) and _only_moves(maker):
                    maker = maker.args[0]
                makers.add(maker)
    return {maker for maker in makers if isinstance(maker, fx.Node)}
