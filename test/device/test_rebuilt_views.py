"""Which tensors share memory with a `grad` that comes through a view whose base was written."""

import pytest
import torch

VIEWS = {
    "reshaped": lambda x: x.view(3, 2, 2),
    "transposed twice": lambda x: x.transpose(0, 2).transpose(0, 2),
    "complex": torch.view_as_complex,
    "reshaped and complex": lambda x: torch.view_as_complex(x.view(6, 2)),
    "complex and conjugated": lambda x: torch.view_as_complex(x).conj(),
    "complex and reshaped": lambda x: torch.view_as_complex(x).flatten(),
}


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_update_of_the_grad_reaches_the_given_gradient_as_on_the_cpu(view, is_written):
    def run(device):
        torch.manual_seed(0)
        leaf = torch.randn(2, 3, 2).to(device).requires_grad_()
        result = view(leaf)
        if is_written:
            with torch.no_grad():
                leaf.add_(1)
        given = torch.randn(result.shape, dtype=result.dtype).to(device)
        result.backward(given)
        leaf.grad.mul_(3)
        return given.cpu(), leaf.grad.cpu()

    torch.testing.assert_close(run("xla"), run("cpu"))


def test_two_leaves_accumulate_apart_through_views_that_outlive_an_update():
    def run(device):
        torch.manual_seed(0)
        leaves = [torch.randn(3, 4).to(device).requires_grad_() for _ in range(2)]
        first, second = (leaf.view(12) for leaf in leaves)
        with torch.no_grad():
            torch._foreach_mul_(leaves, 0.5)
        for _ in range(2):
            (first + second).square().sum().backward()
        return [leaf.grad.cpu() for leaf in leaves]

    torch.testing.assert_close(run("xla"), run("cpu"))


def test_a_second_derivative_goes_through_the_copy():
    def run(device):
        torch.manual_seed(0)
        leaf = torch.randn(3, 4).to(device).requires_grad_()
        base = leaf.clone()
        row = base.view(12)
        base.mul_(2)
        (first,) = torch.autograd.grad(row.pow(3).sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.sum(), leaf)[0].cpu()

    torch.testing.assert_close(run("xla"), run("cpu"))
