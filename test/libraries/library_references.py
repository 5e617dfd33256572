"""Plain PyTorch for the operations that both Liger and fla have."""

import torch

EPS = 1e-6


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight


def rotate(x, cos, sin):
    """Turns each pair of an element of the first half and its twin in the second."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
