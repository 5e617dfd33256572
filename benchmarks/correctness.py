"""Judges each training run by its first gradient and its losses, beside eager PyTorch's.

Note [Honest differences]
A correct gradient differs from eager's by rounding, and by dropout's masks if there are any. How
much depends on the parameter: in bf16 it is 1 or 2% for most, and the whole gradient for one that
should be zero, such as that of attention's key bias. So it is measured. Eager PyTorch takes its
first gradient twice, once with other masks and with weights that are nudged by a rounding error.
The distance between the two is that parameter's noise.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Figures = dict[str, Any]
# By a parameter's name, `gradients.sketch` of its gradient.
Sketches = dict[str, list[float]]

# Peers that are known to be broken. They are run and reported, and do not fail the command.
EXPECTED_FAILURES = {
    "llama/liger+compile": "Liger under torch.compile gives wrong losses",
    "qwen/liger+compile": "Liger under torch.compile faults",
    "moe/liger+compile": "Liger under torch.compile faults",
}
# A gradient below this share of the median parameter's is lost in the others' rounding.
_NEGLIGIBLE = 1e-3
# With dropout, a job's losses are compared as means over so many batches.
_WINDOW = 20


class Comparison(NamedTuple):
    """Of one parameter's gradient. Each is a Euclidean length."""

    length: float
    eager_length: float
    distance: float
    noise: float


def compare(actual: Sketches, eager: Sketches, nudged: Sketches) -> dict[str, Comparison]:
    """A gradient that one of the runs lacks counts as zero."""
    comparisons = {}
    for name, some in (eager | actual).items():
        ours, first, second = (run.get(name, [0] * len(some)) for run in (actual, eager, nudged))
        comparisons[name] = Comparison(
            math.hypot(*ours), math.hypot(*first), math.dist(ours, first), math.dist(second, first)
        )
    return comparisons


def gradient_errors(comparisons: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Each parameter's error as a share of what is allowed, so that above 1 it is wrong.

    An honest gradient is about one noise away from eager's. Noise points in no particular
    direction, so it changes the length much less than that. The shares of eager's length allow
    for kernels that round at other points than eager's do.
    """
    lengths = [Comparison(*each).eager_length for each in comparisons.values()]
    floor = _NEGLIGIBLE * statistics.median(lengths)
    errors = {}
    for name, (length, eager_length, distance, noise) in comparisons.items():
        error = max(
            distance / (2 * noise + 0.05 * eager_length + floor),
            abs(length - eager_length) / (noise / 2 + 0.03 * eager_length + floor),
        )
        errors[name] = error if math.isfinite(distance + noise) else math.inf
    return errors


def loss_error(
    losses: list[float], eager: list[float], has_dropout: bool, in_float8: bool = False
) -> float:
    """The difference from eager's losses as a share of what is allowed."""
    gaps = [abs(loss - other) / eager[0] for loss, other in zip(losses, eager, strict=True)]
    if not math.isfinite(sum(gaps)):
        return math.inf
    if has_dropout:
        # From about the sixth step, some masks make GPT-2's loss spike, in eager PyTorch too.
        return max(max(gaps[:5]) / 0.03, statistics.median(gaps) / 0.05)
    # Rounding differences grow as training goes on, and sooner in float8.
    return max(max(gaps[: 5 if in_float8 else 20]) / 0.03, max(gaps) / 0.1)


def job_error(losses: list[float], eager: list[float], has_dropout: bool) -> float | None:
    """Like `loss_error`, for a job. None if it was stopped with too few losses to compare."""
    eager = eager[: len(losses)]
    if has_dropout:
        # Masks move the loss of a small batch by several percent.
        losses, eager = (
            [
                statistics.fmean(run[i : i + _WINDOW])
                for i in range(0, len(run) - _WINDOW + 1, _WINDOW)
            ]
            for run in (losses, eager)
        )
    return loss_error(losses, eager, has_dropout=False) if losses else None


def _eager_of(name: str) -> str:
    return f"{name.rpartition('/')[0]}/eager"


class Referee:
    """Holds the sketches, which are too large for the figures, until they can be compared."""

    def __init__(self) -> None:
        self._first: dict[str, Sketches] = {}
        self._nudged: dict[str, Sketches] = {}

    def figures(self, name: str, results: dict[str, Any] | None) -> Figures:
        """What a finished contestant adds to the figures. `results` is None if it has failed."""
        results = {"has_stopped": True} if results is None else dict(results)
        for key, sketches in ("gradients", self._first), ("nudged_gradients", self._nudged):
            if key in results:
                sketches[name] = results.pop(key)
        figures = {f"{name}:{key}": value for key, value in results.items()}
        for other, gradients in self._first.items():
            eager = _eager_of(other)
            if other != eager and name in (other, eager) and eager in self._nudged:
                comparisons = compare(gradients, self._first[eager], self._nudged[eager])
                figures[f"{other}:comparisons"] = comparisons
        return figures


class Verdict(NamedTuple):
    worst_parameter: str
    gradient_error: float
    loss_error: float


def _having(figures: Figures, figure: str) -> list[str]:
    return [key.partition(":")[0] for key in figures if key.endswith(f":{figure}")]


def verdicts(figures: Figures) -> dict[str, Verdict]:
    found = {}
    for name in _having(figures, "comparisons"):
        errors = gradient_errors(figures[f"{name}:comparisons"])
        worst = max(errors, key=errors.__getitem__)
        losses = figures[f"{name}:losses"], figures[f"{_eager_of(name)}:losses"]
        in_float8 = figures.get(f"{name}:in_float8", False)
        of_losses = loss_error(*losses, figures[f"{name}:has_dropout"], in_float8)
        found[name] = Verdict(worst, errors[worst], of_losses)
    return found


def job_errors(figures: Figures) -> dict[str, float]:
    errors = {
        name: job_error(figures[f"{name}:job_losses"], eager, figures[f"{name}:has_dropout"])
        for name in _having(figures, "job_losses")
        if (eager := figures.get(f"{_eager_of(name)}:job_losses"))
    }
    return {name: error for name, error in errors.items() if error is not None}


def unchecked(figures: Figures) -> list[str]:
    """The training runs and jobs whose eager run is not among the figures."""
    return [
        name
        for kind in ("losses", "job_losses")
        for name in _having(figures, kind)
        if f"{_eager_of(name)}:{kind}" not in figures
    ]


def failures(figures: Figures) -> dict[str, str]:
    """What is wrong with each contestant that has failed."""
    found = dict.fromkeys(_having(figures, "has_stopped"), "it stopped with an error")
    for name, (parameter, of_gradient, of_losses) in verdicts(figures).items():
        if of_gradient > 1:
            found[name] = f"the gradient of {parameter} errs by {of_gradient:.2f} times its bound"
        elif of_losses > 1:
            found[name] = f"its losses differ from eager's by {of_losses:.2f} times their bound"
    for name, error in job_errors(figures).items():
        if error > 1:
            found[name] = f"its losses differ from eager's by {error:.2f} times their bound"
    for name in _having(figures, "token_error"):
        if not (error := figures[f"{name}:token_error"]) <= 1:
            found[name] = f"its tokens fall short of the best by {error:.2f} times their bound"
    return found
