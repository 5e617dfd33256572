"""Under `use_deterministic_algorithms`, a program repeats to the bit."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import affine, assert_close, assert_equal, pending_hlo
from torch.backends import cudnn

from torch_xla_triton import ops, replay


@contextlib.contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def were_deterministic(compiled):
    found = [is_deterministic for _, is_deterministic in compiled]
    compiled.clear()
    return found


def add_rows(x):
    return x.index_add(0, (x[:, 0] > 0).long(), x)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("wrap", [lambda step: step, torch.compile, replay])
def test_the_mode_at_the_call_counts(wrap, compiled, size):
    x, step = torch.randn(size, 3).to("xla"), wrap(add_rows)
    for _ in range(3):
        step(x).cpu()
    assert set(were_deterministic(compiled)) == {False}
    with deterministic(warn_only=True):
        result = step(x)
    assert_close(result, add_rows(x.cpu()))
    assert were_deterministic(compiled)[-1]


def test_cudnns_flag_is_for_graphs_with_convolutions(compiled, size):
    x = torch.randn(1, size, 5).to("xla")
    with cudnn.flags(enabled=True, deterministic=True):
        results = x + 2, F.conv1d(x, x)
    for result in *results, F.conv1d(x, x):
        result.cpu()
    assert were_deterministic(compiled) == [False, True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.bool])
def test_new_memory_is_filled(dtype):
    def make(device):
        like = torch.ones(2, 3, dtype=dtype, device=device)
        return (
            torch.empty(4, dtype=dtype, device=device),
            torch.empty_strided((2, 2), (1, 4), dtype=dtype, device=device),
            torch.empty_like(like.T),
            like.new_empty(3),
        )

    with deterministic():
        for actual, expected in zip(make("xla"), make("cpu"), strict=True):
            assert actual.stride() == expected.stride()
            assert_close(actual, expected, equal_nan=True)


def test_what_a_kernel_leaves_unwritten_is_filled():
    x = torch.randn(8).to("xla")
    for mode in contextlib.nullcontext(), deterministic():
        with mode:
            out = torch.empty(12, device="xla")
            affine[(1,)](x, out, 2, 0, 8, BLOCK=8)
        assert_equal(out[:8], 2 * x)
    assert out[8:].isnan().all()


def bias_gradient(query, key, value, bias):
    bias = bias.detach().requires_grad_()
    attend = ops.flash_attention if bias.is_xla else F.scaled_dot_product_attention
    return torch.autograd.grad(attend(query, key, value, bias).square().sum(), bias)[0]


@pytest.mark.parametrize("shape", [(1, 2, 20, 20), (2, 1, 1, 20)])
def test_the_gradient_of_a_shared_bias(shape):
    tensors = [*torch.randn(3, 2, 2, 20, 16).half(), torch.randn(shape).half()]
    with deterministic():
        actual = bias_gradient(*(tensor.to("xla") for tensor in tensors))
    assert_close(actual, bias_gradient(*(t.float() for t in tensors)), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_are_added_in_order(dtype):
    indices = torch.randint(6, (3, 11)) ** 2 % 9
    table, source = torch.randn(2, 9, 5).to(dtype), torch.randn(2, 33, 5).to(dtype)
    source[0, 4, 0] = torch.inf

    def results(table, indices, source):
        weight = table.transpose(0, 1).flatten(1).requires_grad_()
        rows = F.embedding(indices, weight, padding_idx=4)
        [grad] = torch.autograd.grad(rows, weight, source.transpose(0, 1).reshape(rows.shape))
        return grad, table.index_add(-2, indices.flatten().int(), source, alpha=-2)

    with deterministic():
        actual = results(table.to("xla"), indices.to("xla"), source.to("xla"))
    assert all(" sort(" in pending_hlo(result) for result in actual)
    expected = results(table.double(), indices, source.double())
    for result, wanted in zip(actual, expected, strict=True):
        assert result.dtype == dtype
        assert_close(result, wanted)


def gradient(function, x, *args):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *args).square().sum(), x)[0]


# Each takes [4096, 64] floats, and as many integers below 7 as those have rows.
PROGRAMS = {
    "index_add": lambda x, i: x[:7].index_add(0, i, x),
    "index_put": lambda x, i: x[:7].index_put((i,), x, accumulate=True),
    "scatter_add": lambda x, i: x[:7].scatter_add(0, i[:, None].expand_as(x), x),
    "embedding": lambda x, i: gradient(lambda table: F.embedding(i, table) * x, x[:7]),
    "gather": lambda x, i: gradient(lambda table: table[i] * x, x[:7]),
    "max_pool": lambda x, i: gradient(F.max_pool2d, x.view(4, 16, 64, 64), 7, 1),
    "upsample": lambda x, i: gradient(F.interpolate, x.view(4, 16, 64, 64), 150, None, "bilinear"),
    "convolution": lambda x, i: gradient(
        lambda filters: F.conv2d(x.view(4, 16, 64, 64), filters), x[:36].view(16, 16, 3, 3)
    ),
    "attention": lambda x, i: gradient(
        lambda q: F.scaled_dot_product_attention(q, q, q), x.view(2, 2, 1024, 64).half()
    ),
    "bias": lambda x, i: bias_gradient(*[x.view(16, 4, 64, 64).half()] * 3, x[:1].half()),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_ten_runs_give_one_result(name):
    x, indices = torch.randn(4096, 64).to("xla"), torch.randint(7, (4096,)).to("xla")
    usual, results = PROGRAMS[name](x, indices).cpu(), []
    for _ in range(10):
        with deterministic():
            results.append(PROGRAMS[name](x, indices))
        torch_xla.sync()
    for result in results:
        assert_equal(result, results[0])
    assert_close(results[0], usual, atol=5e-3 * usual.abs().max().item(), rtol=0)


def test_a_shape_that_was_checked_before_is_refused_in_this_mode():
    pooled = torch.nn.functional.max_pool2d(torch.randn(1, 1, 4, 4), 2, return_indices=True)
    arguments = [*(tensor.to("xla") for tensor in pooled), 2]
    torch.nn.functional.max_unpool2d(*arguments)
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="deterministic"):
        torch.nn.functional.max_unpool2d(*arguments)
