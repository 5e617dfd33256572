"""Programs whose tensors are not on the default device."""

import pytest
import torch
import torch_xla
from support import affine, assert_equal, counter

import torch_xla_triton

pytestmark = pytest.mark.skipif(len(torch_xla.devices()) < 2, reason="needs two devices")


def test_replay_with_state_on_the_second():
    total, x = torch.zeros(8, device="xla:1"), torch.randn(8).round()

    def add(x):
        affine[(1,)](x + total, total, 1.0, 0.5, 8, BLOCK=8)
        return total.sum()

    step, before = torch_xla_triton.replay(add), counter("TritonReplays")
    for _ in range(5):
        result = step(x.to("xla:1"))
    assert counter("TritonReplays") > before
    assert (result.device.index, torch_xla.device().index) == (1, 0)
    assert_equal(total, 5 * (x + 0.5))
