"""New tensors, filled or evenly spaced."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton import dispatch
from torch_xla_triton.aten import special_values
from torch_xla_triton.dispatch import Stage, declare, decompose, override
from torch_xla_triton.patching import Function

declare("empty_like new_empty new_empty_strided new_full new_ones new_zeros", layout="row_major")
declare("fill full_like ones_like zeros_like", layout="like_input")
declare("empty empty_strided zero_", complex="always")
declare("zero_", known="move")
declare("arange.start_out", known="arithmetic")
decompose("tril_indices triu_indices", cause="torch_xla would run it on the CPU.")


@override("full", Stage.REPAIR, known="move")
def _full(kernel: Function, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """torch_xla cannot make a float8 of a Python number."""
    if not special_values.is_float8(dtype):
        return kernel(*args, dtype=dtype, **options)
    return kernel(*args, dtype=torch.float32, **options).to(dtype)


@override("_efficientzerotensor", Stage.IMPLEMENT, bare=True)
def _zeros(*args: Any, **options: Any) -> torch.Tensor:
    """torch_xla would make these zeros, which are the gradient of `sgn`, on the CPU."""
    return torch.zeros(*args, **options)


@override("fill_.Scalar", Stage.REPAIR, known="move")
def _fill(kernel: Function, tensor: torch.Tensor, value: Any) -> torch.Tensor:
    """torch_xla cannot make a float8 of a Python number."""
    if not special_values.is_float8(tensor.dtype):
        return kernel(tensor, value)
    return tensor.copy_(kernel(tensor.float(), value))


@override("arange.start_step", Stage.REPAIR)
def _arange(
    kernel: Callable[..., torch.Tensor], start: float, end: float, step: float = 1, **options: Any
) -> torch.Tensor:
    """torch_xla adds up the step until it passes the end, so `arange(0, 1, 0.1)` has eleven
    elements. For integer dtypes it truncates the bounds before it counts.
    """
    are_whole = all(isinstance(number, int) for number in (start, end, step))
    dtype = options.get("dtype") or (torch.int64 if are_whole else torch.get_default_dtype())
    if (are_whole and dtype is not torch.uint8) or dtype.is_complex or dtype is torch.bool:
        return kernel(start, end, step, **options)
    length = _length(start, end, step, dtype)
    if dtype.is_floating_point:
        working = torch.promote_types(dtype, torch.float32)
    else:
        working, start, step = torch.int64, int(start), int(step)
    positions = kernel(0, length, 1, **{**options, "dtype": working})
    return (positions * step + start).to(dtype)


def _length(start: float, end: float, step: float, dtype: torch.dtype) -> int:
    is_finite = all(map(math.isfinite, (start, end, step)))
    if is_finite and dtype is torch.int64:  # PyTorch truncates the bounds for this dtype alone.
        start, end, step = int(start), int(end), int(step)
    if not (is_finite and step and (end - start) / step >= 0):
        raise RuntimeError(f"arange cannot go from {start} to {end} in steps of {step}.")
    return math.ceil((end - start) / step)


@override("linspace", Stage.IMPLEMENT, bare=True)
def _linspace(start: float, end: float, steps: int, **options: Any) -> torch.Tensor:
    """torch_xla's is float32, whatever dtype it says that it has. PyTorch's decomposition rounds
    at other steps than CUDA, which moves 16-bit points, and those that are then truncated.
    """
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_complex = dtype.is_complex or complex in (type(start), type(end))
    if steps < 2 or is_complex or dtype in (torch.float64, torch.bool):
        return dispatch.decomposition("linspace")(start, end, steps, **options)
    working = dtype if dtype.is_floating_point else torch.float32
    start, end = (_rounded(_rounded(bound, dtype), working) for bound in (start, end))
    step = _rounded(_rounded(end - start, working) / _rounded(steps - 1, working), working)
    # CUDA multiplies and adds float32 with one rounding. In float64, the product is exact.
    wide = torch.float64 if working is torch.float32 else working
    positions = torch.arange(steps, device=options.get("device"))
    from_start, from_end = (
        (positions - origin).to(working).to(wide) * step + bound
        for origin, bound in ((0, start), (steps - 1, end))
    )
    return torch.where(positions < steps // 2, from_start, from_end).to(working).to(dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu").item()


@override("logspace", Stage.REPAIR)
def _logspace(
    kernel: Function, start: Any, end: Any, steps: int, base: float = 10.0, **options: Any
) -> torch.Tensor:
    """torch_xla would run it on the CPU. Integers stay there, since a last bit can change them."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not dtype.is_floating_point or complex in (type(start), type(end)):
        return kernel(start, end, steps, base, **options)
    exponents = torch.linspace(start, end, steps, dtype=torch.float64, device=options["device"])
    return (base**exponents).to(dtype)


@override("fft_fftfreq", Stage.IMPLEMENT, bare=True)
def _frequencies(count: int, spacing: float = 1.0, **options: Any) -> torch.Tensor:
    """PyTorch fills the result by resizing an empty view of it, which an XLA tensor cannot do."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError("fftfreq requires a floating point or complex dtype")
    positions = torch.arange(count, device=options.get("device"))
    cycles = torch.where(positions < (count + 1) // 2, positions, positions - count)
    return cycles.to(dtype) * (1 / (count * spacing) if count * spacing else math.inf)


@override("kaiser_window kaiser_window.periodic kaiser_window.beta", Stage.IMPLEMENT, bare=True)
def _kaiser_window(*args: Any, device: torch.device, **options: Any) -> torch.Tensor:
    """PyTorch calls a kernel that only the CPU and CUDA have."""
    return torch.kaiser_window(*args, device="cpu", **options).to(device)
