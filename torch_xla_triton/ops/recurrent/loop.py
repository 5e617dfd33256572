"""One direction of one recurrent layer, as an operator that is a loop in each pass.

Only the hidden state's product is inside the loop. The input's product comes before it and the
weights' gradients after it, each as one product over all steps.

`sequence` is [steps, batch, features]. `weights` are in `nn.LSTM`'s order: the input's and the
hidden state's, any two biases, any projection. `active` is None or [steps, batch]. Where it is
false, a step leaves the state as it is and gives zeros, so either direction can pass over padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_xla_triton.nodes import as_node, loops
from torch_xla_triton.ops import library
from torch_xla_triton.ops.library import wide
from torch_xla_triton.ops.recurrent.cells import CELLS, Tensors, lstm_output
from torch_xla_triton.patching import Function


class _Weights(NamedTuple):
    of_input: Tensor
    of_hidden: Tensor
    biases: Tensors
    # Empty, or the projection alone.
    projections: Tensors

    @classmethod
    def of(cls, weights: Tensors) -> "_Weights":
        end = len(weights) - len(weights) % 2
        return cls(weights[0], weights[1], weights[2:end], weights[end:])


def _where(masks: Tensors, value: Tensor, other: Any) -> Tensor:
    """`masks` is empty if every step is active."""
    return torch.where(masks[0][..., None], value, other) if masks else value


def _run(
    kind: str,
    sequence: Tensor,
    first: Tensors,
    weights: Tensors,
    active: Tensor | None,
    reverse: bool,
    scan: Function = loops.scan,
) -> list[Tensor]:
    """Gives the output, what the gradient needs of each step, and the last state."""
    cell, dtype = CELLS[kind], sequence.dtype
    masks = [] if active is None else [active]

    def step(state: Tensors, rows: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        (product, *masks), own = rows, _Weights.of(constants)
        products = [wide(product), wide(state[0] @ own.of_hidden.t())]
        for position, bias in enumerate(own.biases):
            products[position] = products[position] + bias
        (hidden, *memory), kept = cell.forward(products[0], products[1], [*map(wide, state)])
        hidden = hidden.to(dtype)
        for projection in own.projections:
            hidden = hidden @ projection.t()
        after = [_where(masks, new, old) for new, old in zip([hidden, *memory], state, strict=True)]
        record = torch.cat([each.to(dtype) for each in (*kept, *state)], -1)
        return after, [_where(masks, hidden, 0), record]

    # An LSTM's memory is a long sum, so it stays in float32 between the steps.
    start = [first[0], *map(wide, first[1:])]
    last, stacks = scan(step, start, [sequence @ weights[0].t(), *masks], weights, reverse)
    return [*stacks, *(each.to(dtype) for each in last)]


def _gradients(
    kind: str,
    sequence: Tensor,
    grads: Tensors,
    weights: Tensors,
    active: Tensor | None,
    reverse: bool,
    records: Tensor,
) -> list[Tensor]:
    """From the gradients of the output and the last state: those of `sequence`, the first state
    and `weights`.
    """
    cell, dtype = CELLS[kind], sequence.dtype
    masks = [] if active is None else [active]

    def split(record: Tensor) -> tuple[Tensor, Tensors]:
        widths = [each.shape[-1] for each in grads[1:]]
        kept, *state = record.split([record.shape[-1] - sum(widths), *widths], -1)
        return kept, state

    def step(later: Tensors, rows: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        (of_output, record, *masks), own = rows, _Weights.of(constants)
        of_hidden, projected = later[0] + of_output, []
        for projection in own.projections:
            projected.append(of_hidden.to(dtype))
            of_hidden = wide(projected[0] @ projection)
        found = cell.backward(*split(wide(record)), [of_hidden, *later[1:]])
        sums = [
            each.to(dtype) for each in (found.from_input, found.from_hidden) if each is not None
        ]
        direct, *of_memory = found.state
        through = wide(sums[-1] @ own.of_hidden)
        earlier: list[Any] = [through if direct is None else through + direct, *of_memory]
        return (
            [_where(masks, new, old) for new, old in zip(earlier, later, strict=True)],
            [_where(masks, each, 0) for each in (*sums, *projected)],
        )

    def summed(left: Tensor, right: Tensor) -> Tensor:
        # An idle step may hold a NaN, which a factor of zero would not remove.
        return left.flatten(0, 1).t() @ _where(masks, right, 0).flatten(0, 1)

    start, own = [*map(wide, grads[1:])], _Weights.of(weights)
    of_first, stacks = loops.scan(step, start, [grads[0], records, *masks], weights, not reverse)
    kept, states = split(records)
    of_projections = [
        summed(stacks.pop(), lstm_output(wide(kept), states).to(dtype)) for _ in own.projections
    ]
    from_input, from_hidden = stacks[0], stacks[-1]
    return [
        from_input @ own.of_input,
        *(each.to(dtype) for each in of_first),
        summed(from_input, sequence),
        summed(from_hidden, states[0]),
        *(each.sum((0, 1)) for each in (from_input, from_hidden) if own.biases),
        *of_projections,
    ]


def _empty_results(kind: str, sequence: Tensor, first: Tensors, *_: Any) -> list[Tensor]:
    widths = [each.shape[1] for each in first]
    recorded = CELLS[kind].kept * widths[-1] + sum(widths)
    stacks = [sequence.new_empty(*sequence.shape[:2], width) for width in (widths[0], recorded)]
    return [*stacks, *(each.new_empty(each.shape) for each in first)]


def _empty_gradients(
    kind: str, sequence: Tensor, grads: Tensors, weights: Tensors, *_: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (sequence, *grads[1:], *weights)]


recurrent = library.define(
    "recurrent(str kind, Tensor sequence, Tensor[] first, Tensor[] weights, Tensor? active,"
    " bool reverse) -> Tensor[]",
    as_node(_run),
    _empty_results,
)
_recurrent_backward = library.define(
    "recurrent_backward(str kind, Tensor sequence, Tensor[] grads, Tensor[] weights,"
    " Tensor? active, bool reverse, Tensor records) -> Tensor[]",
    as_node(_gradients),
    _empty_gradients,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    ctx.kind, sequence, first, weights, active, ctx.reverse = inputs
    ctx.save_for_backward(active, output[1], sequence, *first, *weights)
    ctx.mark_non_differentiable(output[1])


def _unrolled(
    step: Function, state: Tensors, sequences: Tensors, constants: Tensors, reverse: bool
) -> tuple[Tensors, Tensors]:
    """`loops.scan`, with every step in the graph."""
    order, outputs = slice(None, None, -1 if reverse else 1), []
    for rows in [*zip(*sequences, strict=True)][order]:
        state, output = step(state, rows, constants)
        outputs.append(output)
    return state, [torch.stack(each) for each in zip(*outputs[order], strict=True)]


def _differentiate(ctx: Any, grads: Tensors) -> tuple[Any, ...]:
    active, records, *inputs = ctx.saved_tensors
    grads = [grads[0], *grads[2:]]
    count, has_graph = len(grads), torch.is_grad_enabled()
    if has_graph or library.is_under_torch_func() or any(map(_is_batched, grads)):
        # For a second derivative or a batch of gradients, autograd has to see every step.
        with torch.enable_grad():
            inputs = [
                x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs
            ]
            sequence, first, weights = inputs[0], inputs[1:count], inputs[count:]
            output, _, *last = _run(
                ctx.kind, sequence, first, weights, active, ctx.reverse, _unrolled
            )
        found = torch.autograd.grad([output, *last], inputs, grads, create_graph=has_graph)
    else:
        found = _recurrent_backward(
            ctx.kind, inputs[0], grads, inputs[count:], active, ctx.reverse, records
        )
    return None, found[0], list(found[1:count]), list(found[count:]), None, None


_is_batched = torch._C._functorch.is_legacy_batchedtensor
library.set_gradient(recurrent, _save, _differentiate)
