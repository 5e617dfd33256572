"""torch_xla 2.9's `copy` writes its destination, and shares its source's buffer.

Sharing is safe (see Note [Ownership]), but two tensors with one buffer are one parameter of the
next graph, which would then differ from later ones. A `clone` gets its own buffer at the next sync.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_triton.tensors import storage


def copy(
    kernel: Callable[..., Any], destination: torch.Tensor, source: torch.Tensor, *args: Any
) -> torch.Tensor:
    # torch_xla broadcasts only a source that is on XLA. Any other would lend its own shape.
    is_plain_upload = not storage.is_on_xla(source) and source.shape == destination.shape
    if is_plain_upload or not storage.is_on_xla(destination):
        return kernel(destination, source, *args)
    # `copy` should leave its destination alone too, but torch_xla's writes it.
    return kernel(destination.clone(), source.to(destination.device), *args).clone()
