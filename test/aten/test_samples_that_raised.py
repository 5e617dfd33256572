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
    "gathering nothing": lambda x: x[0].gather(0, x.new_zeros(2, 0, dtype=torch.uint8)),
    "filling a scalar": lambda x: x[0, 0].index_fill(0, x.new_zeros(1, dtype=torch.long), x[1, 1]),
    "the gradient of sgn": lambda x: x.sgn() * x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, clean_graph):
    check(FUNCTIONS[name], random(3, 3).requires_grad_())
