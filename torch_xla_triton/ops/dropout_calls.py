"""`dropout`, which PyTorch fuses only on the devices that it knows."""

from typing import Any

import torch


def dropout(tensor: torch.Tensor, p: float, train: bool) -> Any:
    if not (train and 0 < p < 1 and tensor.numel()):
        return NotImplemented
    return torch.native_dropout(tensor, p, True)[0]
