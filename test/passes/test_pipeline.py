"""A pass that fails is an error of the call that needed the graph, and loses no tensor."""

import contextlib
import copy

import pytest
import torch
import torch_xla
from support import assert_close, assert_equal, xla

from torch_xla_triton import replay
from torch_xla_triton.passes import pipeline

pytestmark = pytest.mark.usefixtures("clean_graph")


@pytest.fixture
def failing(monkeypatch):
    """Inside it, compiling a graph that has a cosine must raise."""

    def broken(module):
        raise KeyError("no such id")

    @contextlib.contextmanager
    def expecting():
        message = r"(?s)the pass 'trial' failed.*in broken.*KeyError: 'no such id'"
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=message):
            trial = pipeline.Pass("trial", broken, needs="cosine")
            patch.setattr(pipeline, "PASSES", [*pipeline.PASSES, trial])
            yield

    return expecting


@pytest.mark.parametrize("size", [1301, 1303], ids=["read", "sync"])
def test_the_tensors_survive(failing, size):
    x = torch.randn(size)
    weight = xla(x).mul_(2)
    result = weight.cos()
    with failing():
        result.cpu() if size == 1301 else torch_xla.sync()
    assert_equal(weight, 2 * x)
    assert_close(result, (2 * x).cos())


@pytest.mark.parametrize("wrap", [lambda step: step, replay], ids=["plain", "replay"])
def test_a_training_step_is_undone(failing, wrap):
    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        def step(x, function):
            function(model(x)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    on_cpu, x = torch.nn.Linear(3, 13 + (wrap is replay)), torch.randn(5, 3)
    model = copy.deepcopy(on_cpu).to("xla")
    reference, step = trainer(on_cpu), wrap(trainer(model))
    step(xla(x), torch.tanh)
    torch_xla.sync()
    with failing():
        step(xla(x), torch.sin)
        torch_xla.sync()
    step(xla(x), torch.tanh)
    for _ in range(2):
        reference(x, torch.tanh)
    assert_close(model.weight, on_cpu.weight, atol=1e-5, rtol=1e-5)
