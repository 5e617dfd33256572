"""Compiled functions that write their inputs, or return memory that other tensors have."""

import pytest
import torch
import torch_xla
from support import assert_close, counter, executions, xla
from whole_programs import vocabulary

import torch_xla_triton

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# Each gives the two arguments, from two matrices of one shape.
ARGUMENTS = {
    "separate": lambda x, y: (x, y),
    "detached": lambda x, y: (x.detach(), x),
    "overlapping": lambda x, y: (x[1:], x[:-1]),
    "twice": lambda x, y: (x, x),
    "parts": lambda x, y: (x[1:, 1:], y[:-1, 1:]),
}


def aliases(tensors):
    memories = [tensor.untyped_storage() for tensor in tensors]
    return [memories.index(memory) for memory in memories]


def compare(function, compiled, shape, arguments):
    expected = [torch.randn(shape), torch.randn(shape)]
    actual = [xla(tensor) for tensor in expected]
    actual += compiled(*arguments(*actual))
    expected += function(*arguments(*expected))
    assert aliases(actual) == aliases(expected)
    for tensors in (actual, expected):
        tensors[-1].add_(1)
    torch_xla.sync()
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


QUICK = ["writes", "returns_inputs", "returns_views", "returns_what_it_writes", "returns_aliases"]


@pytest.mark.parametrize(
    ("function", "compiler"),
    [
        pytest.param(
            function,
            compiler,
            marks=() if function.__name__ in QUICK and compiler == "default" else pytest.mark.sweep,
        )
        for function in vocabulary.ONLY_READ + vocabulary.WRITING
        for compiler in vocabulary.COMPILERS
    ],
)
def test_values_and_aliases_at_several_shapes(function, compiler):
    compiled = torch.compile(function, **vocabulary.COMPILERS[compiler])
    for shape in (3, 4), (5, 6):
        for arguments in ARGUMENTS.values():
            compare(function, compiled, shape, arguments)


def test_inputs_that_share_memory_in_the_first_call():
    compare(vocabulary.writes, torch.compile(vocabulary.writes), (3, 4), ARGUMENTS["detached"])


def test_only_a_write_to_shared_memory_leaves_the_node():
    x, y = xla(torch.randn(2, 3, 4))
    x.add_(1)
    before = counter("TritonUncompiledCalls")
    torch.compile(vocabulary.computes)(x, y)
    torch.compile(vocabulary.writes)(x, y.clone())
    assert counter("TritonUncompiledCalls") == before
    torch.compile(vocabulary.writes)(x, y)
    assert counter("TritonUncompiledCalls") == before + 1


def test_as_strided_reaches_the_rest_of_an_inputs_base():
    def function(a, b):
        return (a.as_strided((2, 2), (5, 1), 1) + 1, b.as_strided((3,), (2,)))

    compiled = torch.compile(function)
    for name in ("separate", "parts"):
        compare(function, compiled, (3, 4), ARGUMENTS[name])


def test_a_written_input_that_needs_a_gradient():
    def function(x):
        x.mul_(x + 1)
        return x[1:]

    compiled = torch.compile(function)
    for rows in (3, 5):
        expected = torch.randn(rows, 4, requires_grad=True)
        actual = xla(expected.detach()).requires_grad_()
        for call, leaf in ((function, expected), (compiled, actual)):
            inner = leaf * 2
            (call(inner[1:]).square().sum() + inner.sum()).backward()
        assert_close(actual.grad, expected.grad)


def test_openxla_runs_at_once_and_loses_nothing_that_is_pending():
    x = torch.randn(4)
    on_xla = xla(x)
    pending = on_xla + 1
    same = torch.compile(lambda x: x.detach(), backend="openxla")(on_xla)
    doubled = torch.compile(lambda x: x * 2, backend="openxla")(same)
    before = executions()
    for actual, expected in ((pending, x + 1), (same, x), (doubled, 2 * x)):
        assert_close(actual, expected)
    assert executions() == before


def test_openxla_inside_replay():
    step = torch_xla_triton.replay(torch.compile(lambda x: x.mul_(2) + 1, backend="openxla"))
    x = torch.randn(4)
    on_xla = xla(x)
    for _ in range(4):
        assert_close(step(on_xla), x.mul_(2) + 1)


@pytest.mark.parametrize(
    "function",
    [vocabulary.returns_views, vocabulary.returns_aliases, vocabulary.returns_what_it_writes],
)
def test_the_results_of_a_replay_keep_their_aliases(function):
    step, before = torch_xla_triton.replay(function), counter("TritonReplays")
    for _ in range(3):
        compare(function, step, (3, 4), ARGUMENTS["separate"])
    assert counter("TritonReplays") == before + 1


def test_a_replay_returns_views_of_its_state_and_of_any_batch():
    total, data = torch.zeros(4, device="xla"), torch.randn(4, 4)
    step = torch_xla_triton.replay(lambda row: (total.add_(row)[1:], row[2:], row))
    on_xla, before = xla(data), counter("TritonReplays")
    rows = on_xla.unbind()
    results = [step(row) for row in rows]
    assert all(result[2] is row for result, row in zip(results, rows, strict=True))
    assert counter("TritonReplays") == before + 2
    on_xla.neg_()
    for (part, end, _), row in zip(results, data, strict=True):
        assert_close(part, data.sum(0)[1:])
        assert_close(end, -row[2:])


def test_a_returned_view_takes_a_write_that_needs_a_gradient():
    x, source = xla(torch.randn(3, 4)), xla(torch.randn(2, 4)).requires_grad_()
    part, _, total = torch.compile(vocabulary.returns_aliases)(x, x)
    part.copy_(source)
    total.square().sum().backward()
    assert_close(source.grad, 2 * source)
