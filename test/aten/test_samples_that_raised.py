"""Samples of PyTorch's `op_db` for which torch_xla raises and the CPU does not."""

import pytest
import torch
from against_cpu import check, random
from torch.nn import functional as F

FUNCTIONS = {
    "group norm of no images": lambda x: F.group_norm(x[:0], 1, x[0], x[1]),
    "squeezing a scalar": lambda x: (
        torch.squeeze_copy(x[0, 0], 0),
        torch.squeeze_copy(x[0, 1], [-1]),
    ),
    "sides of another dtype": lambda x: torch.linalg.solve_triangular(
        x, x.detach().double(), upper=True
    ).detach(),
    "the gradient of sgn": lambda x: x.sgn() * x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, clean_graph):
    check(FUNCTIONS[name], random(3, 3).requires_grad_())
