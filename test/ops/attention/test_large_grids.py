"""More examples, heads or groups than the 65,535 that a grid's second dimension allows."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla

pytestmark = pytest.mark.gpu
MANY = 66_000


@pytest.mark.parametrize("queries", [1, 16])
@pytest.mark.parametrize(("batch", "heads"), [(MANY, 1), (1, MANY), (260, 260), (65_535, 1)])
def test_attention(batch, heads, queries):
    inputs = [
        torch.randn(batch, heads, length, 8, device="xla").bfloat16().requires_grad_()
        for length in (queries, 128, 128)
    ]
    output = F.scaled_dot_product_attention(*inputs)
    gradients = torch.autograd.grad(output.square().sum(), inputs)
    torch_xla.sync()

    def ends(tensor):
        rows = tensor.detach().flatten(0, 1)
        return torch.cat([rows[:8], rows[-8:]]).cpu().double()

    exact = [ends(tensor).requires_grad_() for tensor in inputs]
    expected = F.scaled_dot_product_attention(*exact)
    references = [expected, *torch.autograd.grad(expected.square().sum(), exact)]
    for result, reference in zip([output, *gradients], references, strict=True):
        assert (ends(result) - reference).norm() < 0.02 * reference.norm()


def test_grouped_matmul():
    left, right = torch.randn(8, MANY), torch.randn(MANY, 8)
    ends = torch.arange(1, MANY + 1, dtype=torch.int32)
    result = torch._grouped_mm(left.to("xla"), right.to("xla"), offs=ends.to("xla"))
    torch.testing.assert_close(result.cpu(), left.T[:, :, None] * right[:, None])
