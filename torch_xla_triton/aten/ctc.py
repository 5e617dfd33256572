"""The loss of connectionist temporal classification, which torch_xla would run on the CPU.

A path's *states* are the target's labels, with a blank around each. One loop over time sums the
paths from the start, and one, for the gradient, those from the end. The lengths are operands, so
new ones compile nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from torch_xla_triton.dispatch import Stage, override
from torch_xla_triton.nodes import as_node, loops
from torch_xla_triton.xla import checks, xlac
from torch_xla_triton.xla.checks import Range

Tensor = torch.Tensor
Lengths = Tensor | Sequence[int]

_CAUSE = "torch_xla would run it on the CPU."


def _positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device="cpu") if like.is_cpu else xlac.iota([count], like, "s64")


@as_node
def _states(targets: Tensor, lengths: Tensor, width: int, blank: int) -> Tensor:
    """[batch, 2 * width + 1]. Those after a target's end are blank."""
    positions = _positions(width, lengths)
    if targets.dim() == 1:
        places = (lengths.cumsum(0) - lengths)[:, None] + positions
        targets = pad(targets, (0, 1))[places.clamp(0, len(targets))]
    labels = targets.long().masked_fill(positions >= lengths[:, None], blank)
    return pad(pad(labels[..., None], (1, 0), value=blank).flatten(1), (0, 1), value=blank)


def _arriving(sums: Tensor, may_skip: Tensor) -> Tensor:
    """A path stays, takes the next state, or skips a blank."""
    stepped, skipped = (pad(sums, (by, 0), value=-math.inf)[:, :-by] for by in (1, 2))
    ways = sums, stepped, skipped.masked_fill(~may_skip, -math.inf)
    most = ways[0].maximum(ways[1]).maximum(ways[2])
    most = most.masked_fill(most == -math.inf, 0)
    return torch.log(sum((way - most).exp() for way in ways)) + most  # type: ignore[arg-type]


def _paths(scores: Tensor, states: Tensor, is_real: Tensor, first: Any) -> tuple[Tensor, Tensor]:
    """The log-probability of arriving in each state: at each time, and after the last."""
    # Only a blank between two different labels can be left out.
    may_skip = states != pad(states, (2, 0))[:, :-2]
    is_first = (_positions(states.shape[1], states) == first).expand(states.shape)
    start = _arriving(torch.zeros_like(scores[0]).masked_fill(~is_first, -math.inf), may_skip)

    def advance(state: list[Tensor], rows: list[Tensor], fixed: list[Tensor]) -> Any:
        [arrived], (score, is_real) = state, rows
        return [torch.where(is_real, _arriving(arrived + score, *fixed), arrived)], [arrived]

    [last], [history] = loops.scan(advance, [start], [scores, is_real], [may_skip])
    return history, last


def _scores(log_probs: Tensor, states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[time, batch, state], and whether each time is within its input."""
    scores = log_probs.gather(2, states.expand(len(log_probs), -1, -1))
    return scores, (_positions(len(log_probs), lengths)[:, None] < lengths)[..., None]


@as_node
def _losses(log_probs: Tensor, states: Tensor, lengths: Tensor, counts: Tensor) -> list[Tensor]:
    scores, is_real = _scores(log_probs, states, lengths)
    history, last = _paths(scores, states, is_real, 0)
    # The paths that end in the last label or the last blank are those that arrive in that blank.
    losses = -last.gather(1, (2 * counts[:, None]).clamp(max=states.shape[1] - 1))[:, 0]
    return [losses.masked_fill(counts > lengths, math.inf), history + scores]


@as_node
def _gradient(
    grad: Tensor,
    log_probs: Tensor,
    states: Tensor,
    lengths: Tensor,
    counts: Tensor,
    losses: Tensor,
    from_start: Tensor,
    zero_infinity: bool,
) -> Tensor:
    """As in PyTorch, it is that of the logits, of which `log_probs` must be the `log_softmax`."""
    scores, is_real = _scores(log_probs, states, lengths)
    last = states.shape[1] - 1 - 2 * counts[:, None]
    from_end = _paths(scores.flip(0, 2), states.flip(1), is_real.flip(0), last)[0].flip(0, 2)
    shares = (from_start + from_end + losses[:, None]).exp()
    shares = torch.zeros_like(log_probs).scatter_add(2, states.expand(shares.shape), shares)
    is_impossible = losses[:, None] == math.inf
    result = (log_probs.exp() - shares) * grad[:, None]
    result = result.masked_fill(is_impossible, 0 if zero_infinity else math.nan)
    return result.masked_fill(~is_real, 0)


def _operands(
    log_probs: Tensor, targets: Tensor, *sizes: Lengths, blank: int, width: int | None = None
) -> list[Tensor]:
    """The states, and the lengths of the inputs and of the targets: checked, and on the device."""
    lengths, counts = (
        each.flatten() if isinstance(each, Tensor) else torch.tensor(each, device="cpu")
        for each in sizes
    )
    _check(log_probs, targets, lengths, counts, blank)
    if targets.dim() == 1 and xlac.may_execute():
        # Joined targets have another length in each batch, which would be another graph.
        targets, counts = targets.cpu(), counts.cpu()
    if width is None:
        width = _width(log_probs, targets, counts)
    text = "ctc_loss: input length {value} is out of bounds for {high} steps"
    lengths = checks.require(Range(lengths, 0, len(log_probs), text))
    text = "ctc_loss: target length {value} is out of bounds for {high} targets"
    counts = checks.require(Range(counts, 0, targets.shape[-1], text))
    if targets.dim() == 1:
        text = "ctc_loss: the target lengths add up to {value}, but there are {high} targets"
        counts = checks.require(Range(counts.sum(), len(targets), len(targets), text, on=counts))
    text = "ctc_loss: target {value} is out of bounds for {size} classes"
    states = _states(targets, counts.to(targets.device).long(), width, blank)
    states = checks.require(Range(states, 0, log_probs.shape[2] - 1, text))
    return [each.to(log_probs.device).long() for each in (states, lengths, counts)]


def _check(log_probs: Tensor, targets: Tensor, lengths: Tensor, counts: Tensor, blank: int) -> None:
    if log_probs.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss is not implemented for {log_probs.dtype}.")
    batch = log_probs.shape[1:2]
    fits = targets.dim() == 1 or (targets.dim() == 2 and targets.shape[:1] == batch)
    if not (fits and log_probs.dim() == 3 and log_probs.numel()):
        raise RuntimeError(
            f"ctc_loss cannot take log_probs of shape {list(log_probs.shape)} with targets of shape"
            f" {list(targets.shape)}."
        )
    if not lengths.shape == counts.shape == batch:
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    if lengths.is_floating_point() or counts.is_floating_point():
        raise RuntimeError("input_lengths and target_lengths must be integral")
    if not 0 <= blank < log_probs.shape[2]:
        raise RuntimeError("blank must be in label range")


def _width(log_probs: Tensor, targets: Tensor, counts: Tensor) -> int:
    """Room for the longest target that its input can hold. Few batches differ in it."""
    if targets.dim() == 2:
        return targets.shape[1]
    longest = int(counts.max()) if counts.is_cpu else len(targets)
    return min(len(log_probs), 1 << max(longest - 1, 31).bit_length())


@override("_ctc_loss _ctc_loss.Tensor", Stage.IMPLEMENT, cause=_CAUSE, layout="row_major")
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Sequence[Tensor]:
    operands = _operands(log_probs, targets, input_lengths, target_lengths, blank=blank)
    return _losses(log_probs, *operands)


@override(
    "_ctc_loss_backward _ctc_loss_backward.Tensor",
    Stage.IMPLEMENT,
    cause=_CAUSE,
    layout="row_major",
)
def _ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    losses: Tensor,
    from_start: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    sizes, width = (input_lengths, target_lengths), from_start.shape[2] // 2
    with checks.off():  # The gradient follows from the losses, which were checked.
        operands = _operands(log_probs, targets, *sizes, blank=blank, width=width)
    return _gradient(grad, log_probs, *operands, losses, from_start, zero_infinity)
