"""Narrow floats are rounded where CUDA's eager kernels round them, and nowhere else."""

import pytest
import torch
import torch_xla
from support import assert_equal
from torch.nn import functional as F

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cast_there_and_back_rounds(dtype, compiled, fresh_compiler):
    def error(x):
        return x - x.to(dtype).float()

    x = torch.randn(1000)
    assert_equal((torch.compile(error) if compiled else error)(x.to("xla")), error(x))


def compensated_sum(total, term):
    lost = torch.zeros_like(term)
    for _ in range(20):
        exact = total.float() + term + lost
        total = exact.to(total.dtype)
        lost = exact - total
        torch_xla.sync()
    return total


@pytest.mark.parametrize("dtype", HALVES)
def test_a_compensated_sum_keeps_terms_below_the_last_place(dtype):
    total, term = (1 + torch.rand(1000)).to(dtype), torch.rand(1000) * torch.finfo(dtype).eps / 2
    assert_equal(compensated_sum(total.to("xla"), term.to("xla")), compensated_sum(total, term))


# The numbers fit neither dtype, but their products with one are exact in float32. So the results
# do not depend on whether a multiplication and an addition are fused.
NUMBER = 1 + 2**-11 + 2**-12
WITH_NUMBERS = {
    "add": lambda x, y: x + NUMBER,
    "subtract from": lambda x, y: NUMBER - x,
    "CPU tensor": lambda x, y: torch.tensor(NUMBER) - x,
    "alpha": lambda x, y: torch.sub(x, y, alpha=NUMBER),
    "rsub": lambda x, y: torch.rsub(x, y, alpha=NUMBER),
    "in place": lambda x, y: x.clone().add_(y, alpha=-NUMBER),
    "foreach": lambda x, y: torch._foreach_add([x], NUMBER)[0],
    "addcmul": lambda x, y: torch.addcmul(x, y, y.sign(), value=NUMBER),
    "leaky_relu": lambda x, y: F.leaky_relu(x, NUMBER),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_a_number_stays_in_float32(name, dtype):
    """The CPU rounds the number first, so the reference is its result in float32."""
    function, (x, y) = WITH_NUMBERS[name], torch.randn(2, 1000).to(dtype)
    expected = function(x.float(), y.float()).to(dtype)
    assert_equal(function(x.to("xla"), y.to("xla")), expected)
