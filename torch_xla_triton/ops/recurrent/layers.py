"""Sends PyTorch's operators for whole recurrent layers to our loop."""

from typing import Any

import torch
from torch import Tensor

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.ops import library
from torch_xla_triton.ops.recurrent.cells import CELLS, Tensors
from torch_xla_triton.ops.recurrent.loop import recurrent
from torch_xla_triton.ops.recurrent.packing import Pack, Packing, Unpack
from torch_xla_triton.patching import replace

replace(
    torch.nn,
    "GRU",
    cause="torch_xla has put its own there, which takes no CPU tensor and no packed sequence.",
)(torch.nn.modules.rnn.GRU)


def _fits(
    kind: str, sequence: Tensor, states: Tensors, weights: Tensors, has_biases: bool, *counts: int
) -> bool:
    """Whether all is as the modules pass it. PyTorch's own code takes the rest, or raises."""
    layers, directions = counts
    tensors = [sequence, *states, *weights]
    if not (
        sequence.is_floating_point()
        and all((each.dtype, each.device) == (sequence.dtype, sequence.device) for each in tensors)
        and all(each.numel() > 0 for each in tensors)
        and [each.dim() for each in (sequence, *states)] == [3] * (3 if kind == "lstm" else 2)
        and all(each.shape[:2] == (layers * directions, sequence.shape[1]) for each in states)
    ):
        return False
    output, hidden = states[0].shape[2], states[-1].shape[2]
    rows = CELLS[kind].gates * hidden
    others = [
        (rows, output),
        *[(rows,)] * (2 * has_biases),
        *[(output, hidden)] * (output != hidden),
    ]
    widths = [sequence.shape[2]] * directions + [output * directions] * (layers - 1) * directions
    expected = [shape for width in widths for shape in ((rows, width), *others)]
    return [tuple(weight.shape) for weight in weights] == expected


def _lowered(tensors: Tensors) -> list[Tensor]:
    dtype = torch.get_autocast_dtype("xla")
    return [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]


def _layers(
    kind: str,
    sequence: Tensor,
    active: Tensor | None,
    state: Tensor | Tensors,
    weights: Tensors,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> Any:
    states, directions = [state] if isinstance(state, Tensor) else state, 1 + bidirectional
    if torch.is_autocast_enabled("xla"):
        # Autocast's own rule would cast a packed tensor, which then forgets its padded source.
        [sequence], states, weights = map(_lowered, ([sequence], states, weights))
    if library.is_under_torch_func() or not _fits(
        kind, sequence, states, weights, has_biases, layers, directions
    ):
        return NotImplemented
    count, lasts = len(weights) // (layers * directions), []
    for layer in range(layers):
        if layer and dropout and train:
            sequence = torch.dropout(sequence, dropout, True)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            first, own = [each[index] for each in states], weights[index * count :][:count]
            output, _, *last = recurrent(kind, sequence, first, own, active, bool(direction))
            outputs.append(output)
            lasts.append(last)
        sequence = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return sequence, *map(torch.stack, zip(*lasts, strict=True))


@override("lstm.input gru.input rnn_tanh.input rnn_relu.input", Stage.ROUTE, with_name=True)
def _on_padded(name: str, sequence: Tensor, *args: Any) -> Any:
    """PyTorch would put every step into the graph."""
    *others, batch_first = args
    if sequence.dim() != 3:
        return NotImplemented
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    results = _layers(name.partition(".")[0], sequence, None, *others)
    if results is NotImplemented or not batch_first:
        return results
    return results[0].transpose(0, 1), *results[1:]


@override("lstm.data gru.data rnn_tanh.data rnn_relu.data", Stage.ROUTE, with_name=True)
def _on_packed(name: str, data: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    """PyTorch would put every step into the graph, each with its own size."""
    if (packing := Packing.of(data, batch_sizes)) is None:
        return NotImplemented
    sequence = Unpack.apply(data, packing, 0)
    results = _layers(name.partition(".")[0], sequence, packing.active, *args)
    if results is NotImplemented:
        return results
    return Pack.apply(results[0], packing), *results[1:]
