"""Autograd sees what the `torch._foreach_*` operators write."""

import pytest
import torch

UPDATES = {
    "number": lambda targets, others: torch._foreach_mul_(targets, 0.5),
    "numbers": lambda targets, others: torch._foreach_add_(targets, [1, 2.5]),
    "tensor": lambda targets, others: torch._foreach_div_(targets, others[0].sum()),
    "tensors": lambda targets, others: torch._foreach_add_(targets, others, alpha=3),
    "copy": torch._foreach_copy_,
    "alone": lambda targets, others: torch._foreach_neg_(targets),
    "three lists": lambda targets, others: torch._foreach_addcmul_(targets, others, others, 2),
    "factors": lambda targets, others: torch._foreach_addcdiv_(
        targets, others, others, torch.tensor([0.5, -2])
    ),
    "out": lambda targets, others: torch.ops.aten._foreach_sin.out(others, out=targets),
}


@pytest.mark.parametrize("is_inferring", [False, True])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_values_and_versions_are_the_cpus(update, is_inferring):
    def run(device):
        torch.manual_seed(0)
        with torch.inference_mode(is_inferring):
            targets, others = ([torch.randn(n).to(device) for n in (3, 5)] for _ in range(2))
            update(targets, others)
        versions = [] if is_inferring else [each._version for each in targets + others]
        return [each.cpu() for each in targets], versions

    torch.testing.assert_close(run("xla"), run("cpu"))


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_backward_pass_after_a_foreach_step_raises(device):
    weight = torch.randn(4).to(device).requires_grad_()
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    torch.optim.RMSprop([weight], foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
