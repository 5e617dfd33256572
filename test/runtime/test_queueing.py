"""A graph that has run before is admitted by its caller, who may also queue it."""

import pytest
import torch
import torch_xla
from support import assert_close, counter

from torch_xla_triton import _tensors
from torch_xla_triton.runtime import execution

STEPS = 6


@pytest.fixture(autouse=True)
def queueing_in_caller(on_gpu, clean_graph):
    """The host back end does without it, since it has no latency to win."""
    if on_gpu and not execution.prompt_wait():
        pytest.skip("is for a process with one GPU")
    _tensors.allow_queueing_in_caller(3600)
    yield
    _tensors.allow_queueing_in_caller(execution.prompt_wait())


def queued_by_caller(wait, size):
    """How many of a loop's graphs are, if `wait` follows each. Each `size` is another graph."""
    expected = torch.randn(size)
    state, before = expected.to("xla"), counter("TritonGraphsQueuedByCaller")
    for _ in range(STEPS):
        change = torch.randn(size)
        expected = expected * 0.5 + change
        state.mul_(0.5).add_(change.to("xla"))
        torch_xla.sync()
        wait(state)
    count = counter("TritonGraphsQueuedByCaller") - before
    assert_close(state, expected)
    return count


def test_a_graph_that_is_waited_for():
    assert queued_by_caller(lambda _: torch_xla.core.xla_model.wait_device_ops(), 11) == STEPS - 1


def test_a_graph_whose_result_is_read():
    assert queued_by_caller(torch.Tensor.cpu, 12) == STEPS - 1


def test_a_loop_that_does_not_wait_goes_on_tracing():
    assert queued_by_caller(lambda _: None, 13) == 0


def test_a_late_wait_does_not_count():
    _tensors.allow_queueing_in_caller(1e-9)
    assert queued_by_caller(torch.Tensor.cpu, 14) == 0


def test_a_failed_check_still_raises():
    table = torch.randn(5, 3)
    on_xla = table.to("xla")
    for row in (0, 1, 2, 3):
        assert_close(on_xla.index_select(0, torch.tensor([row]).to("xla")), table[[row]])
    before = counter("TritonGraphsQueuedByCaller")
    with pytest.raises(RuntimeError, match="out of"):
        on_xla.index_select(0, torch.tensor([7]).to("xla")).cpu()
    assert counter("TritonGraphsQueuedByCaller") == before + 1
