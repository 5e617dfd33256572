"""Triton launches in a padded graph, whose padding is poisoned."""

import pytest
import torch
import torch_xla
from integration_kernels import SQUARES, leaves
from padded_calls import (
    assert_all_padded,
    count,
    padding_at_once,
    with_changing_sizes,
    without_a_rule,
)
from sized_launches import CASES, note_width, strided_sums
from support import affine, assert_close, compilations, over, row_sum, xla
from torch._dynamo.utils import counters

pytestmark = pytest.mark.filterwarnings("ignore:.*first valid config")


def of_length(x):
    return with_changing_sizes(x, lambda _: [1])


_RARER = (
    "no_input",
    "block_from_size",
    "fixed_offset",
    "parts",
    "triton_op",
    "descriptor",
    "triton_call",
)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.sweep) if n in _RARER else n for n in CASES]
)
def test_the_kernel_sees_its_true_launch(name):
    function, reference = CASES[name]
    compiled = torch.compile(function, fullgraph=True)
    with padding_at_once():
        traced = counters["stats"]["unique_graphs"]
        for length in (9, 11, 8):
            x = torch.randn(3, length, 8)
            assert_close(compiled(of_length(xla(x))), reference(x))
        # A descriptor is encoded on the host, so its sizes are fixed.
        assert counters["stats"]["unique_graphs"] == traced + (3 if name == "descriptor" else 1)
        if name == "descriptor":
            assert not count("TritonPaddedCalls")
        else:
            assert_all_padded()


def test_a_scalar_that_changes_beside_the_sizes():
    @torch.compile(fullgraph=True)
    def step(x, shift):
        out = torch.empty_like(x)
        over(affine, x, x, out, 1 / x.shape[1], shift, block=16)
        return out

    with padding_at_once():
        for length, shift in [(9, 5), (10, 6), (11, -7)]:
            x = torch.randn(3, length, 8)
            assert_close(step(of_length(xla(x)), shift), x / length + shift)
        assert_all_padded()


def test_gradients_and_one_graph_for_a_bucket():
    def loss(square, x, weight):
        return (square(x * weight).transpose(0, 1).sin()).mean()

    compiled = torch.compile(loss, fullgraph=True)
    weight = torch.randn(8)
    with padding_at_once():
        for length in (9, 10, 11):
            tokens = torch.randint(-3, 3, (3, length, 8))
            [ours], [own] = leaves(weight), leaves(weight, device="cpu")
            before = compilations()
            compiled(SQUARES["function"], of_length(xla(tokens)), ours).backward()
            torch_xla.sync()
            assert length == 9 or compilations() == before
            loss(torch.square, tokens, own).backward()
            assert_close(ours.grad, own.grad, atol=1e-4, rtol=1e-4)
        assert_all_padded()


def test_exact_sizes_need_no_new_trace(monkeypatch):
    monkeypatch.setenv("TORCH_XLA_TRITON_BUCKETS", "0")
    function, reference = CASES["in_place"]
    compiled = torch.compile(function, fullgraph=True)
    with padding_at_once():
        traced = counters["stats"]["unique_graphs"]
        # The first is a multiple of 16, which Triton compiles in.
        for length in (16, 9):
            x = torch.randn(3, length, 8)
            assert_close(compiled(of_length(xla(x))), reference(x))
        assert counters["stats"]["unique_graphs"] == traced + 1
        assert count("TritonExactCalls") == 2


def test_a_kernel_reads_and_writes_what_another_graph_left_padded():
    @torch.compile(fullgraph=True)
    def second(y):
        over(affine, y, y, y, 2.0, y.shape[1])
        return y.sum(1)

    first = torch.compile(torch.exp, fullgraph=True)
    with padding_at_once():
        x = torch.randn(3, 9, 8)
        y = first(of_length(xla(x)))
        assert_close(second(of_length(y)), (2 * x.exp() + 9).sum(1))
        assert_close(y, 2 * x.exp() + 9)
        assert_all_padded()
        assert not count("TritonUncompiledCalls")


def test_a_size_that_crossed_a_graph_break():
    @torch.compile
    def step(x):
        rows = 3 * x.shape[1]
        y, out = x * 2, x.new_empty(rows)
        torch._dynamo.graph_break()
        row_sum[(rows,)](y, out, 8, 8, BLOCK=8)
        return out

    torch.compiler.reset()
    for length in (5, 6, 7, 9):
        traced = counters["stats"]["unique_graphs"]
        x = torch.randn(3, length, 8)
        assert_close(step(xla(x)), 2 * x.sum(2).flatten())
        torch_xla.sync()
        assert length < 7 or counters["stats"]["unique_graphs"] == traced


def test_a_gradient_with_other_strides_than_dynamo_assumed():
    class Sums(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            out = gradient.new_empty(3, 8)
            strided_sums[(2,)](gradient, out, gradient.stride(), (3, gradient.shape[1]), 8)
            return out[:, None] + gradient

    compiled = torch.compile(lambda x: Sums.apply(x).mT.contiguous(), fullgraph=True)
    with padding_at_once():
        [x], gradient = leaves(torch.randn(3, 9, 8)), torch.randn(3, 8, 9)
        compiled(of_length(x)).backward(xla(gradient))
        assert_close(x.grad, gradient.mT + gradient.sum(2)[:, None])
        assert_all_padded()


def test_a_kernel_that_cannot_load_its_grid_runs_exactly():
    @torch.compile(fullgraph=True)
    def step(x):
        out = x.new_zeros(1)
        note_width[(x.shape[1],)](out)
        return out

    with padding_at_once():
        assert_close(step(of_length(xla(torch.randn(3, 9)))), [9])
        assert without_a_rule() == ["torch_xla_triton::launch"]
