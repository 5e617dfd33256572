"""`max_pool2d` that will need a gradient, as the first layers of image models use it."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.ops import library
from torch_xla_triton.ops.max_pool import maxima

# The graph grows with the window's area.
_WIDEST = 3


def max_pool2d(
    image: torch.Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    settings = [
        [*sizes] * (2 if len(sizes) == 1 else 1) for sizes in (window, stride or window, padding)
    ]
    if not (
        image.requires_grad
        and torch.is_grad_enabled()
        and image.dim() in (3, 4)
        and image.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and image.numel()
        and set(dilation) == {1}
        and not ceil_mode
        and not library.is_under_torch_func()
        and all(len(pair) == 2 for pair in settings)
        and all(
            0 <= 2 * border <= width and 0 < width <= min(_WIDEST, size + 2 * border) and step > 0
            for size, width, step, border in zip(image.shape[-2:], *settings, strict=True)
        )
    ):
        return NotImplemented
    return maxima(image, *settings)[0]
