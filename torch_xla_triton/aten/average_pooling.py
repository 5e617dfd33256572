"""Average pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from torch_xla_triton import dispatch
from torch_xla_triton.aten import filters
from torch_xla_triton.dispatch import Stage, declare, override
from torch_xla_triton.patching import Function
from torch_xla_triton.tensors import storage

declare("adaptive_avg_pool2d _adaptive_avg_pool2d avg_pool2d", layout="like_input_format")
declare("_adaptive_avg_pool2d_backward avg_pool2d_backward", layout="input_format", check=True)
declare(
    "_adaptive_avg_pool3d _adaptive_avg_pool3d_backward avg_pool3d avg_pool3d_backward",
    layout="row_major",
    check=True,
)
declare("_adaptive_avg_pool2d avg_pool2d", check=True)


@override("_adaptive_avg_pool2d", Stage.REWRITE, gradient_in_format=True, widen=True)
def _adaptive_average(tensor: torch.Tensor, size: Sequence[int]) -> Any:
    """torch_xla turns to the CPU for a size that does not divide the image's."""
    if not all(size) or all(
        have % want == 0 for have, want in zip(tensor.shape[-2:], size, strict=False)
    ):
        return NotImplemented
    return dispatch.decomposition("_adaptive_avg_pool2d")(tensor, size)


@override("adaptive_avg_pool2d", Stage.REWRITE, gradient_in_format=True)
def _global_average(tensor: torch.Tensor, size: Sequence[int]) -> Any:
    """PyTorch restrides this mean in place for channels-last images, which cannot be compiled."""
    if list(size) != [1, 1] or tensor.dim() != 4 or not tensor.numel():
        return NotImplemented
    return tensor.mean((2, 3), keepdim=True)


@override("avg_pool2d avg_pool3d", Stage.REWRITE, with_name=True, gradient_in_format=True)
def _average(
    name: str,
    tensor: torch.Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """torch_xla ignores `divisor_override`, and turns to the CPU for `ceil_mode`."""
    if divisor_override is None and not (ceil_mode and count_include_pad):
        return NotImplemented
    rank = 2 if name == "avg_pool2d" else 3
    window, stride, padding = (
        [*sizes] * (rank // len(sizes)) for sizes in (window, stride or window, padding)
    )
    pool = getattr(functional, name)
    shape = pool(torch.empty(tensor.shape, device="meta"), window, stride, padding, ceil_mode).shape
    padded = functional.pad(tensor, [side for size in padding[::-1] for side in (size, size)])
    # What the last window reaches beyond the padding.
    sizes = zip(shape[-rank:], stride, window, padded.shape[-rank:], strict=True)
    beyond = [max(0, (count - 1) * step + width - size) for count, step, width, size in sizes]

    def means(values: torch.Tensor) -> torch.Tensor:
        return pool(
            functional.pad(values, [n for size in beyond[::-1] for n in (0, size)]), window, stride
        )

    if divisor_override is None:
        return means(padded) / means(torch.ones_like(padded))
    return means(padded) * (math.prod(window) / divisor_override)


@override("avg_pool2d avg_pool3d", Stage.REPAIR, with_name=True, widen=True)
def _average_into(name: str, kernel: Function, *args: Any) -> torch.Tensor:
    """A call with `out=` skips the rewrite, and would reach torch_xla's kernel."""
    result = storage.on_wrappers(_average, name, *args)
    return kernel(*args) if result is NotImplemented else result


def _divide(counts: Sequence[int], image: torch.Tensor) -> bool:
    sides = image.shape[-len(counts) :]
    return all(size % count == 0 for size, count in zip(sides, counts, strict=True))


@override("_adaptive_avg_pool3d", Stage.REPAIR)
def _adaptive_average_3d(
    kernel: Function, image: torch.Tensor, counts: Sequence[int]
) -> torch.Tensor:
    """torch_xla turns to the CPU for a size that does not divide the image's."""
    if _divide(counts, image) or not image.is_floating_point():
        return kernel(image, counts)
    return storage.on_wrappers(filters.resampled, image, counts, False)


@override(
    "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward",
    Stage.REPAIR,
    with_name=True,
)
def _adaptive_average_backward(
    name: str, kernel: Function, grad: torch.Tensor, image: torch.Tensor
) -> torch.Tensor:
    """torch_xla turns to the CPU for a size that does not divide the image's."""
    rank = 2 if "2d" in name else 3
    if _divide(grad.shape[-rank:], image):
        return kernel(grad, image)
    return storage.on_wrappers(filters.resampled, grad, tuple(image.shape[-rank:]), True)
