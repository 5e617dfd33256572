"""A local module of the scripts beside it. None of them knows of XLA."""

import torch
from torch import nn


class Scaled(nn.Linear):
    def __init__(self, inputs, outputs, device=None):
        super().__init__(inputs, outputs, True, device)

    def forward(self, x):
        ramp = torch.arange(1, self.out_features + 1, device=x.device)
        return super().forward(x.type(torch.float32)) * ramp


def make(device):
    torch.manual_seed(0)
    return nn.Sequential(Scaled(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)


def data():
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))
    return inputs, inputs.sum(1, keepdim=True).sin()


def is_on_xla(*tensors):
    return all(tensor.is_cuda and "xla" in repr(tensor.device) for tensor in tensors)
