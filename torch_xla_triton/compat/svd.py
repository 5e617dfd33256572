"""torch_xla 2.9's SVD of a batch gives wrong results, so that runs on the CPU.

It infers the singular values' shape without the batch, and transposes V's first two dimensions.
"""

from collections.abc import Callable
from typing import Any

import torch


def svd(kernel: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dim() == 2 and tensor.numel():
        return kernel(tensor, *args, **kwargs)
    return tuple(part.to(tensor.device) for part in torch._linalg_svd(tensor.cpu(), *args))
