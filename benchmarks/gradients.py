"""Sketches of a model's gradients, which are small enough to send to another process."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.correctness import Sketches

_SKETCH_SIZE = 509
_CHUNK = 256 * _SKETCH_SIZE
_SIGNS = np.random.RandomState(0).choice(np.float32([-1, 1]), 2 * _CHUNK)
_BF16_ROUNDING = 2.0**-9


def sketch(tensor: torch.Tensor) -> list[float]:
    """Sums of the elements with random signs, which keep lengths and distances to a few percent."""
    values = tensor.detach().cpu().flatten().float().numpy()
    sums, offsets = np.zeros(_SKETCH_SIZE), np.random.RandomState(0)
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        # Drawing a sign for each element of a large model would take seconds.
        signed = chunk * _SIGNS[offsets.randint(_CHUNK) :][: len(chunk)]
        sums += np.pad(signed, (0, -len(chunk) % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE).sum(0)
    return sums.tolist()


def of_first_step(model: torch.nn.Module, optimizer: torch.optim.AdamW) -> Sketches:
    """After one step, Adam's average is a fixed share of the gradient.

    Keeping `grad` itself would give XLA's program more results than the one that is timed.
    """
    share = 1 - optimizer.defaults["betas"][0]
    return {
        name: [value / share for value in sketch(optimizer.state[parameter]["exp_avg"])]
        for name, parameter in model.named_parameters()
        if optimizer.state.get(parameter)
    }


def with_nudged_weights(
    model: torch.nn.Module, loss_of: Callable[[torch.nn.Module], torch.Tensor]
) -> Sketches:
    """See Note [Honest differences]. The model itself stays as it is."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn_like(parameter, dtype=torch.float32)
            parameter.copy_(parameter * (1 + _BF16_ROUNDING * noise))
    loss_of(model).backward()
    return {name: sketch(p.grad) for name, p in model.named_parameters() if p.grad is not None}
