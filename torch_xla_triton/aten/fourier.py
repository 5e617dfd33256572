"""Fourier transforms, and short-time ones.

XLA transforms up to three last dimensions at once: on a GPU with cuFFT, as PyTorch does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import _refs
from torch.nn.functional import pad

from torch_xla_triton.aten.complex_numbers.parts import joined, parts
from torch_xla_triton.dispatch import Stage, kernels, override
from torch_xla_triton.nodes import as_node
from torch_xla_triton.xla import numerics

Tensor = torch.Tensor

_MAX_DIMENSIONS = 3
_RULES: dict[str, Any] = {"check": True, "layout": "always_meta", "complex": "always"}


def _over(
    dims: Sequence[int], kind: numerics.Transform, tensor: Tensor, last_length: int | None = None
) -> Tensor:
    dims, last = tuple(dims), tuple(range(-len(dims), 0))
    lengths = [tensor.shape[dim] for dim in dims]
    lengths[-1] = last_length or lengths[-1]
    if not all(lengths) or tensor.dtype.to_real() not in (torch.float32, torch.float64):
        raise RuntimeError(f"XLA has no Fourier transform of {lengths} points of {tensor.dtype}.")
    return numerics.fourier(kind, tensor.movedim(dims, last), lengths).movedim(last, dims)


def _over_any_number(dims: Sequence[int], kind: numerics.Transform, tensor: Tensor) -> Tensor:
    for start in range(0, len(dims), _MAX_DIMENSIONS):
        tensor = _over(dims[start : start + _MAX_DIMENSIONS], kind, tensor)
    return tensor


def _normalized(result: Tensor, points: int, normalization: int, is_inverse: bool) -> Tensor:
    """PyTorch's modes 0, 1 and 2 divide by 1, by the root of `points`, and by `points`."""
    factor = points ** (is_inverse - normalization / 2)
    if factor == 1:
        return result.clone()
    return joined(*(x * factor for x in parts(result))) if result.is_complex() else result * factor


@override("_fft_c2c", Stage.IMPLEMENT, **_RULES)
@as_node
def _complex_transform(z: Tensor, dims: list[int], normalization: int, is_forward: bool) -> Tensor:
    """torch_xla would run it on the CPU."""
    result = _over_any_number(dims, "FFT" if is_forward else "IFFT", z)
    return _normalized(result, math.prod(z.shape[d] for d in dims), normalization, not is_forward)


@override("_fft_r2c", Stage.IMPLEMENT, **_RULES)
@as_node
def _real_transform(x: Tensor, dims: list[int], normalization: int, is_one_sided: bool) -> Tensor:
    """torch_xla would run it on the CPU."""
    if not is_one_sided:
        return _complex_transform(x.to(x.dtype.to_complex()), dims, normalization, True)
    result = _over(dims[-_MAX_DIMENSIONS:], "RFFT", x)
    result = _over_any_number(dims[:-_MAX_DIMENSIONS], "FFT", result)
    return _normalized(result, math.prod(x.shape[dim] for dim in dims), normalization, False)


@override("_fft_c2r", Stage.IMPLEMENT, **_RULES)
@as_node
def _inverse_real_transform(z: Tensor, dims: list[int], normalization: int, length: int) -> Tensor:
    """torch_xla would run it on the CPU."""
    *others, last = dims
    half = _over_any_number(others, "IFFT", z).movedim(last, -1).narrow(-1, 0, length // 2 + 1)
    # The first and the middle frequency of a real signal are real. PyTorch is to ignore any
    # imaginary parts there, which cuFFT does only at some lengths.
    real, imaginary = parts(half)
    imaginary = pad(imaginary[..., 1 : (length + 1) // 2], (1, 1 - length % 2))
    result = _over([-1], "IRFFT", joined(real, imaginary), length).movedim(-1, last)
    return _normalized(result, math.prod(result.shape[dim] for dim in dims), normalization, True)


@override("stft", Stage.REWRITE)
def _short_time_transform(signal: Tensor, *args: Any, **options: Any) -> Any:
    """The gradient of PyTorch's kernel would put the position of every sample into the graph."""
    options |= dict(zip(kernels.argument_names("stft")[1:], args, strict=False))
    if not signal.requires_grad or options.get("align_to_window"):
        return NotImplemented
    return _refs.stft(signal, center=False, **options)


@override("istft", Stage.REWRITE)
def _inverse_short_time_transform(
    spectra: Tensor,
    size: int,
    hop: int | None = None,
    width: int | None = None,
    window: Tensor | None = None,
    is_centered: bool = True,
    is_normalized: bool = False,
    is_one_sided: bool | None = None,
    length: int | None = None,
    is_complex: bool = False,
) -> Any:
    """PyTorch's kernel reads a value to check the window, and its decomposition fails for an odd
    size. Arguments that do not fit are left to that kernel, for its error.
    """
    if not (spectra.is_complex() and spectra.dim() in (2, 3) and spectra.numel()):
        return NotImplemented
    hop, width = size // 4 if hop is None else hop, size if width is None else width
    bins, count = spectra.shape[-2:]
    is_one_sided = bins != size if is_one_sided is None else is_one_sided
    if not 0 < hop <= width <= size or bins != (size // 2 + 1 if is_one_sided else size):
        return NotImplemented
    window = spectra.real.new_ones(width) if window is None else window
    total, start = size + hop * (count - 1), size // 2 if is_centered else 0
    length = total - 2 * start if length is None else length
    fits = window.shape == (width,) and window.device == spectra.device and length > 0
    if not fits or (is_one_sided if is_complex else window.is_complex()):
        return NotImplemented

    def added_up(frames: Tensor) -> Tensor:
        shape = [*frames.shape[:-2], total]
        whole = torch.ops.aten.unfold_backward(frames, shape, len(shape) - 1, size, hop)
        return whole[..., start : start + length]

    window = pad(window, ((size - width) // 2, (size - width + 1) // 2))
    weights = added_up((window * window).expand(count, size))
    torch._assert_async(~(weights.abs() < 1e-11).any(), "istft: the windows overlap and add to 0.")
    inverse = torch.fft.ifft if is_complex else torch.fft.irfft
    signal = added_up(inverse(spectra.mT, size, norm="ortho" if is_normalized else None) * window)
    return pad(signal / weights, (0, length - signal.shape[-1]))
