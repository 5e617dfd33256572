"""A loop of XLA's whose end depends on its values."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.while_loop import while_loop_dense
from torch_xla.core import xla_builder
from torch_xla.core.xla_builder import Op

from torch_xla_triton.nodes import Function, Node
from torch_xla_triton.patching import replace
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES


def repeat_while(
    condition: Function, function: Function, tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """`while condition(*tensors): tensors = function(*tensors)`, with no read on the host.

    Both are pure, as in Note [Nodes]. They may read other tensors, but draw no random numbers.
    """

    def with_condition(*state: torch.Tensor) -> list[torch.Tensor]:
        # The body tests the condition, since a failed check is not reported from elsewhere.
        return [*state, condition(*state).reshape(())]

    operands = with_condition(*tensors)
    count = len(operands)
    body = Node(
        "repeated", lambda *state: with_condition(*function(*state)), tensors, tensors[0].device
    )
    if body.needs_key:
        raise NotImplementedError("On XLA, a while loop cannot draw random numbers.")
    # The loop's state is `tensors`, the condition, and the other tensors that the body reads.
    positions = []
    for source in body.sources:
        positions.append(source if isinstance(source, int) else len(operands))
        if not isinstance(source, int):
            operands.append(source)

    def is_unfinished(state: Op) -> Op:
        return state.get_tuple_element(count - 1)

    def advance(state: Op) -> Op:
        results = Op.call(body.computation, list(map(state.get_tuple_element, positions)))
        owners = [results] * count + [state] * (len(operands) - count)
        return Op.tuple([owner.get_tuple_element(i) for i, owner in enumerate(owners)])

    def loop(*inputs: Op) -> Op:
        start = Op.tuple(inputs)
        parts = (
            xla_builder.create_computation(part.__name__, part, [start.shape()])
            for part in (is_unfinished, advance)
        )
        end = start.while_loop(*parts)
        return Op.tuple([end.get_tuple_element(i) for i in range(len(tensors))])

    types = tuple(ELEMENT_TYPES[operand.dtype].name for operand in operands)
    shapes = list(map(xla_builder.mkshape, types, (operand.shape for operand in operands)))
    computation = xla_builder.create_computation("repeat_while", loop, shapes)
    return xlac.apply_computation(computation, types, operands)


@replace("torch_xla.experimental.fori_loop", "_xla_while_loop_wrapper")
def _while_loop(
    condition: Function,
    function: Function,
    carried: Sequence[Any],
    outer: Sequence[Any] | None = None,
    fake_tensor: bool = False,
) -> tuple[Any, ...]:
    """torch_xla's loop mixes up its operands if the functions read other tensors."""
    outer = tuple(outer or ())
    # `torch.while_loop` gives bare values, and functions that expect them. `fori_loop` does not.
    is_bare = not storage.is_wrapper(next(filter(torch.is_tensor, (*carried, *outer))))
    is_cast, dtype = torch.is_autocast_enabled("xla"), torch.get_autocast_dtype("xla")
    others = [each for each in outer if torch.is_tensor(each) and storage.is_on_xla(each)]

    def call(given: Function, *state: torch.Tensor) -> Any:
        state = tuple(map(storage.unwrap, state)) if is_bare else state
        stand_ins = dict(zip(map(id, others), state[len(carried) :], strict=True))
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, is_bare),
            torch.autocast("xla", dtype, is_cast, False),
        ):
            return given(*state[: len(carried)], *(stand_ins.get(id(x), x) for x in outer))

    def advance(*state: torch.Tensor) -> list[torch.Tensor]:
        return [*call(function, *state), *state[len(carried) :]]

    if all(torch.is_tensor(each) and storage.is_on_xla(each) for each in carried):
        # What cannot be a loop of XLA's, such as a random draw, runs in Python.
        with contextlib.suppress(RuntimeError):
            state = repeat_while(functools.partial(call, condition), advance, [*carried, *others])
            return tuple(map(storage.unwrap, state) if is_bare else state)[: len(carried)]
    return while_loop_dense(condition, function, tuple(carried), outer)
