"""`torch.manual_seed` seeds every device but XLA's, so every run draws the same numbers there.

Seeding XLA would start it, which must wait for `use_spmd` or `torch_xla.launch`. So until it has
started, the seed is kept here, and the first thing that needs a random number sets it.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm

from torch_xla_triton import _tensors
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

Function = Callable[..., Any]

RANDOM_OPERATORS = (
    *("bernoulli", "bernoulli.p", "bernoulli_.Tensor", "exponential_", "multinomial", "normal_"),
    *("normal.float_Tensor", "normal.Tensor_float", "normal.Tensor_Tensor", "random_", "uniform_"),
    *("random_.from", "random_.to", "randperm", "rrelu_with_noise"),
)

_waiting: list[int] = []


def choose_generator() -> None:
    """For a GPU, torch_xla 2.8 chose ThreeFry. XLA's choice can take twice as long to compile."""
    os.environ.setdefault("XLA_RNG_BIT_GENERATOR", "three_fry")


def accept_generators() -> None:
    """`torch.Generator("xla")` fails. torch_xla's operators take the CPU's, so it gives one."""
    _tensors.give_cpu_generators()


def manual_seed_all(seed: int) -> None:
    _waiting[:] = [seed % 2**64]
    if xlac.runtime_is_initialized():
        _set_waiting_seed()


def _set_waiting_seed() -> None:
    if _waiting:
        seed = _waiting.pop()
        for device in xm.get_xla_supported_devices():
            xm.set_rng_state(seed, device)


def seed_xla_too(seed_custom_device: Function) -> Function:
    """Wraps the last step of `torch.manual_seed` and `torch.seed`."""

    @functools.wraps(seed_custom_device)
    def wrapper(seed: int) -> None:
        seed_custom_device(seed)
        manual_seed_all(int(seed))

    return wrapper


def seeded(function: Function, *args: Any, **kwargs: Any) -> Any:
    _set_waiting_seed()
    return function(*args, **kwargs)


def draw(kernel: Function, *args: Any, **kwargs: Any) -> Any:
    """With a generator of its own, `kernel` runs on the CPU, and must not wait for its inputs."""
    if kwargs.get("generator") is not None:
        xlac.compute(
            [arg for arg in args if isinstance(arg, torch.Tensor) and storage.is_on_xla(arg)]
        )
        xlac.wait_for_device()
    return seeded(kernel, *args, **kwargs)


def permutation(count: int, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    """`randperm`. torch_xla 2.9's ignores the seed, so each read of it gives another order."""
    keys = torch.randint(1 << 62, (count,), device=options["device"])
    return keys.argsort().to(dtype or torch.int64)


def seed_first(binding: Function) -> Function:
    return functools.partial(seeded, binding)
