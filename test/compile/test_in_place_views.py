"""Operators that change only a tensor's sizes and strides, inside a compiled function."""

import pytest
import torch

STEPS = {
    "transpose_": lambda x: x.sin().transpose_(0, 1).cumsum(0),
    "t_": lambda x: (x * 2).t_() + 1,
    "squeeze_": lambda x: x.sum(0, keepdim=True).squeeze_(0).unsqueeze_(1) * 2,
    "stft": lambda x: torch.stft(x, 8, window=x[0, :8], return_complex=False),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients(name, dynamic, fresh_compiler):
    compiled = torch.compile(STEPS[name], dynamic=dynamic)
    x = torch.randn(3, 20, requires_grad=True)
    on_xla = x.detach().to("xla").requires_grad_()
    results = [STEPS[name](x), compiled(on_xla)]
    for result in results:
        result.square().sum().backward()
    torch.testing.assert_close(results[1].cpu(), results[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(on_xla.grad.cpu(), x.grad, atol=1e-3, rtol=1e-4)
