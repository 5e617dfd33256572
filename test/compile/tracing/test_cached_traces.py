"""Traces in the persistent cache. `torch.compiler.reset()` stands for a new process."""

import functools

import pytest
import torch
from support import assert_close, counter
from torch.utils.checkpoint import checkpoint

from torch_xla_triton.compile import partitioning
from torch_xla_triton.compile.tracing import keys
from torch_xla_triton.xla import sharding

pytestmark = pytest.mark.usefixtures("fresh_compiler", "full_precision")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_XLA_TRITON_CACHE", "on")
    monkeypatch.setenv("TORCH_XLA_TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


def run(function, tensors, device):
    inputs = [t.detach().clone().to(device).requires_grad_(t.requires_grad) for t in tensors]
    results = function(*inputs)
    if results[0].requires_grad:
        results[0].float().square().sum().backward()
    return [*results, *inputs, *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def hits(function, *tensors, reset=True, **options):
    """Compiles it, checks it against the CPU, and tells how many traces came from the cache."""
    if reset:
        torch.compiler.reset()
    before = counter("TritonTraceCacheHit")
    actual = run(torch.compile(function, fullgraph=True, **options), tensors, "xla")
    for ours, theirs in zip(actual, run(function, tensors, "cpu"), strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    return counter("TritonTraceCacheHit") - before


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


FACTOR = 2


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTOR


def model(x, w, total):
    hidden = checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False)
    total.add_(hidden.detach().sum())
    hidden = Scaled.apply(hidden) * torch.tensor([1.0, 2.0, 3.0]).to(x.device)
    return hidden.t(), hidden[1:], x[1:]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cached_trace_keeps_gradients_writes_and_views(dynamic, monkeypatch):
    def inputs(rows):
        return torch.randn(rows, 4), weights(4, 3), torch.randn(())

    assert hits(model, *inputs(5), dynamic=dynamic) == 0
    assert hits(model, *inputs(7 if dynamic else 5), dynamic=dynamic) == 1
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert hits(model, *inputs(5), dynamic=dynamic) == 0


def test_whatever_differs_is_traced_again(folder, monkeypatch):
    def scaled(factor):
        return lambda x: [x * factor + torch.ones(3, device=x.device)]

    x = torch.arange(6).view(2, 3)
    assert [hits(scaled(factor), x) for factor in (2, 2, 2.0, 3)] == [0, 1, 0, 0]
    assert [hits(scaled(2), y) for y in (x.int(), x[:1], x.t().contiguous().t())] == [0, 0, 0]
    assert [hits(scaled(2), y) for y in (torch.randn(3), weights(3), weights(3))] == [0, 0, 1]
    with torch.no_grad():
        assert hits(scaled(2), weights(3)) == 0
    with sharding.working_on_shards():
        assert hits(scaled(2), x) == 0
    torch.set_default_dtype(torch.float64)
    try:
        assert hits(scaled(2), x) == 0
    finally:
        torch.set_default_dtype(torch.float32)

    for entry in folder.glob("*.trace"):
        entry.write_bytes(entry.read_bytes()[:-5])
    assert [hits(scaled(2), x), hits(scaled(2), x)] == [0, 1]
    monkeypatch.setattr(keys, "_software", lambda: b"another release")
    assert hits(scaled(2), x) == 0


def test_functions_from_one_factory_are_told_apart():
    def pooling(pool):
        return lambda x: [pool(x, 2)]

    adaptive, plain = torch.nn.functional.adaptive_max_pool2d, torch.nn.functional.max_pool2d
    x = torch.randn(1, 6, 6)
    assert [hits(pooling(pool), x) for pool in (adaptive, plain, adaptive)] == [0, 0, 1]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("window", [2, 4])
def test_max_pooling_is_cached(window, requires_grad):
    def function(x):
        return [torch.nn.functional.max_pool2d(x, window)]

    x = torch.randn(2, 3, 8, 8, requires_grad=requires_grad)
    assert [hits(function, x) for _ in range(2)] == [0, 1]


def test_a_cached_trace_holds_only_for_sizes_that_pass_its_tests(monkeypatch):
    def asking_about_the_size(joint, inputs, **options):
        answers.append(bool(inputs[0][0] > 5))
        return partition(joint, inputs, **options)

    def function(x):
        return [x.sin()]

    answers, partition = [], partitioning.partition
    monkeypatch.setattr(partitioning, "partition", asking_about_the_size)
    assert [hits(function, weights(size), dynamic=True) for size in (6, 8)] == [0, 1]
    assert [hits(function, weights(size), dynamic=True, reset=False) for size in (9, 4)] == [0, 0]
    assert answers == [True, False]


def test_a_librarys_operator_or_function_is_never_cached(folder):
    with torch.library._scoped_library("cached_traces", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factor, "CompositeImplicitAutograd")
        hidden = torch.compiler.allow_in_graph(lambda x: x * factor)
        wrapped = torch.compiler.allow_in_graph(functools.lru_cache(0)(lambda x: x * factor))
        for factor in (2, 3):  # noqa: B007
            assert hits(lambda x: [torch.ops.cached_traces.scale(x)], torch.randn(3)) == 0
            assert hits(lambda x: [hidden(x)], torch.randn(3)) == 0
            assert hits(lambda x: [wrapped(x)], torch.randn(3)) == 0
    assert not list(folder.glob("*.trace"))
