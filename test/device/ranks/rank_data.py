"""What the checks of a rank share. Every rank can work out every other's data."""

import sys

import torch

START, RANK, SIZE = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def everyones(*shape, seed=0, dtype=torch.float32):
    """Whole numbers, whose sums are exact."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 12, (SIZE, *shape), generator=generator).to(dtype)


def own(data):
    return data[RANK].to("xla")


def assert_equal(tensor, expected):
    torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0, equal_nan=True)
