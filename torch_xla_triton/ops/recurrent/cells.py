"""What each kind of recurrent layer does with its two products in one step, and the gradient.

`from_input` and `from_hidden` are those products, with their biases. `state` is the hidden state,
and for an LSTM also its memory. All tensors are matrices with a row for each sequence.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


class Gradients(NamedTuple):
    from_input: Tensor
    # None if it is the same.
    from_hidden: Tensor | None
    # Of the earlier state, apart from what reaches it through `from_hidden`.
    state: Sequence[Tensor | None]


class Cell(NamedTuple):
    # The products have this many columns for each of the state's.
    gates: int
    # From `from_input`, `from_hidden` and `state` to the next state, and the values to keep.
    forward: Callable[[Tensor, Tensor, Tensors], tuple[Tensors, Tensors]]
    # From those values joined, `state`, and the gradients of the next state.
    backward: Callable[[Tensor, Tensors, Tensors], Gradients]
    # How many values are kept.
    kept: int


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    sums = (from_input + from_hidden).chunk(4, -1)
    admit, retain, new, emit = (
        sums[0].sigmoid(),
        sums[1].sigmoid(),
        sums[2].tanh(),
        sums[3].sigmoid(),
    )
    memory = retain * state[1] + admit * new
    return (emit * memory.tanh(), memory), (admit, retain, new, emit)


def lstm_output(kept: Tensor, state: Tensors) -> Tensor:
    """The hidden state that a step gave, before any projection."""
    admit, retain, new, emit = kept.chunk(4, -1)
    return emit * (retain * state[1] + admit * new).tanh()


def _lstm_backward(kept: Tensor, state: Tensors, grads: Tensors) -> Gradients:
    admit, retain, new, emit = kept.chunk(4, -1)
    squashed = (retain * state[1] + admit * new).tanh()
    of_memory = grads[1] + grads[0] * emit * (1 - squashed * squashed)
    of_sums = [
        of_memory * new * admit * (1 - admit),
        of_memory * state[1] * retain * (1 - retain),
        of_memory * admit * (1 - new * new),
        grads[0] * squashed * emit * (1 - emit),
    ]
    return Gradients(torch.cat(of_sums, -1), None, (None, of_memory * retain))


def _gru(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, retain = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return [new + retain * (state[0] - new)], (reset, retain, new, hiddens[2])


def _gru_backward(kept: Tensor, state: Tensors, grads: Tensors) -> Gradients:
    reset, retain, new, hidden = kept.chunk(4, -1)
    of_new = grads[0] * (1 - retain) * (1 - new * new)
    of_gates = [
        of_new * hidden * reset * (1 - reset),
        grads[0] * (state[0] - new) * retain * (1 - retain),
    ]
    from_input, from_hidden = (
        torch.cat([*of_gates, last], -1) for last in (of_new, of_new * reset)
    )
    return Gradients(from_input, from_hidden, [grads[0] * retain])


def _plain(
    activate: Callable[[Tensor], Tensor], derive: Callable[[Tensor, Tensor], Tensor]
) -> Cell:
    def forward(from_input: Tensor, from_hidden: Tensor, _: Tensors) -> tuple[Tensors, Tensors]:
        state = [activate(from_input + from_hidden)]
        return state, state

    def backward(kept: Tensor, _: Tensors, grads: Tensors) -> Gradients:
        return Gradients(derive(grads[0], kept), None, [None])

    return Cell(1, forward, backward, 1)


# By the name of PyTorch's operator.
CELLS = {
    "lstm": Cell(4, _lstm, _lstm_backward, 4),
    "gru": Cell(3, _gru, _gru_backward, 4),
    "rnn_tanh": _plain(torch.tanh, lambda grad, result: grad * (1 - result * result)),
    "rnn_relu": _plain(torch.relu, lambda grad, result: torch.where(result <= 0, 0, grad)),
}
