"""torch_xla 2.9 removed what 2.8 offered for Triton kernels and custom calls on GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_xla_triton.api import custom_calls
from torch_xla_triton.kernel import jit
from torch_xla_triton.patching import Function, patch, provide_as, replace
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.arrays import Array

provide_as("torch_xla.experimental.triton", __name__)

_LEGACY_PLATFORMS = ("cuda", "gpu", "cpu", "host")


@dataclass(frozen=True)
class Payload:
    """A launch without its tensors. Each is replaced by its dtype."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    meta: dict[str, Any]


@dataclass(frozen=True)
class _Pointer:
    dtype: torch.dtype


def triton_call(*args: Any, kernel: Any, grid: Any, debug: bool = False, **meta: Any) -> Payload:
    """The payload for `_xla_gpu_custom_call`. With `debug`, it prints the kernel's PTX."""
    args = tuple(float(arg) if isinstance(arg, np.floating) else arg for arg in args)
    if debug:
        print(kernel.warmup(*args, grid=grid, **meta).asm["ptx"])
    pointers = tuple(_Pointer(arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args)
    return Payload(kernel, grid, pointers, meta)


@replace(xlac.BINDINGS, "_xla_gpu_custom_call", cause=__doc__)
def gpu_custom_call(
    inputs: Sequence[torch.Tensor],
    payload: Payload,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[torch.dtype],
) -> list[torch.Tensor]:
    """The kernel's pointer parameters take `inputs`, then the new outputs, which are returned."""
    if not isinstance(payload, Payload):
        raise TypeError(
            "The payload must come from torch_xla.experimental.triton.triton_call in this process."
        )
    name = f"Triton kernel '{jit.name_of(payload.kernel)}'"
    expected = [arg.dtype for arg in payload.args if isinstance(arg, _Pointer)]
    given = [*(tensor.dtype for tensor in inputs), *dtypes]
    if given != expected or len(shapes) != len(dtypes) or not inputs:
        raise TypeError(
            f"{name} has pointers to {expected} in its payload, but the inputs and outputs are"
            f" {given}, with {len(shapes)} output shapes. At least one input is needed."
        )
    outputs = [
        inputs[0].new_empty(tuple(shape), dtype=dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    tensors = iter([*(tensor.detach().clone() for tensor in inputs), *outputs])
    args = [next(tensors) if isinstance(arg, _Pointer) else arg for arg in payload.args]
    payload.kernel[jit.as_sizes(payload.grid)](*args, **payload.meta)
    return outputs


@replace(xlac.BINDINGS, "_xla_register_custom_call_target", cause=__doc__)
def register_custom_call_target(name: str, function: Any, platform: str) -> None:
    if platform.strip().lower() not in _LEGACY_PLATFORMS:
        raise ValueError(f"Custom call '{name}' is for the platform {platform!r}, not 'CUDA'.")
    custom_calls.register_custom_call_target(name, function, legacy=True)


@patch(xlac.BINDINGS, "_xla_custom_call")
def route_legacy_targets(xla_custom_call: Function) -> Function:
    """A target with torch_xla 2.8's signature is reached only through our FFI handler."""

    def wrapper(
        inputs: Sequence[torch.Tensor],
        target: str,
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[torch.dtype],
        has_side_effect: bool,
        opaque: str | bytes,
        *rest: Any,
    ) -> list[torch.Tensor]:
        if not custom_calls.is_legacy(target):
            return xla_custom_call(inputs, target, shapes, dtypes, has_side_effect, opaque, *rest)
        out = [Array(tuple(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        with torch.no_grad():
            return list(
                custom_calls.custom_call(
                    target,
                    inputs,
                    out,
                    attributes={"opaque": opaque},
                    has_side_effect=has_side_effect,
                )
            )

    return wrapper
