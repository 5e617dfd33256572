"""Makes the fake tensors of `torch.compile` on XLA behave as real ones do."""

import functools
from typing import Any

import torch
import torch_xla
from torch._prims_common import suggest_memory_format

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import random_state

_ANY_XLA_DEVICE = torch.device("xla")


@patch(torch._subclasses.FakeTensor, "__new__")
def with_index(new: Function) -> Function:
    """A fake tensor on "xla" gets no index, and so cannot be combined with one on "xla:0"."""

    @functools.wraps(new)
    def wrapper(
        cls: type, fake_mode: Any, elem: Any, device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.device(device) == _ANY_XLA_DEVICE:
            device = torch_xla.device()
        return new(cls, fake_mode, elem, device, *args, **kwargs)

    return wrapper


@patch(torch._subclasses.fake_tensor, "run_fallback_kernel")
def without_drawing(run: Function) -> Function:
    """An operator with no meta kernel is traced by running it, so a gamma sample uses up a draw."""

    def wrapper(fake_mode: Any, operator: Any, leaves: Any, *args: Any) -> Any:
        devices = (leaf.fake_device for leaf in leaves if fake_mode.is_our_fake(leaf))
        if (device := next((each for each in devices if each.type == "xla"), None)) is None:
            return run(fake_mode, operator, leaves, *args)
        with random_state.drawing_from(random_state.Stream(device, 0)):
            return run(fake_mode, operator, leaves, *args)

    return wrapper


@patch(torch._C, "_conv_determine_backend_memory_format")
def convolve_as_cudnn(choose_format: Function) -> Function:
    """A fake convolution's result on XLA would never be channels last, as cuDNN's can be."""

    def wrapper(image: torch.Tensor, weight: torch.Tensor, backend: Any) -> torch.memory_format:
        if image.device.type != "xla" or image.dtype == torch.float64:
            return choose_format(image, weight, backend)
        own = suggest_memory_format(image)
        return suggest_memory_format(weight) if own == torch.contiguous_format else own

    return wrapper
