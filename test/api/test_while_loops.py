"""`torch.while_loop` and `fori_loop`, once torch_xla has made them loops of XLA's."""

import torch
from torch_xla.debug import metrics


def loop(x, weight, bias, limit):
    def body(count, x):
        return count + 1, x * weight + bias[count[None]]

    return torch.while_loop(lambda count, x: count < limit, body, (torch.zeros_like(limit), x))


def test_loops_over_outer_tensors(fresh_compiler):
    from torch_xla.experimental.fori_loop import fori_loop

    x, weight, bias = torch.randn(3, 4)
    inputs = [each.to("xla") for each in (x, weight, bias, torch.tensor(3))]
    reads = metrics.metric_data("TransferFromDeviceTime")
    ours = loop(inputs[0] + 1, inputs[1] * 2, *inputs[2:])
    assert metrics.metric_data("TransferFromDeviceTime") == reads
    expected = loop(x + 1, weight * 2, bias, torch.tensor(3))
    torch.testing.assert_close(ours, expected, check_device=False)

    scale = inputs[1] * 2
    result = fori_loop(inputs[3] - 2, inputs[3], lambda x: x * scale, inputs[0])[1]
    torch.testing.assert_close(result.cpu(), x * (weight * 2) ** 2)
