"""Whole kernels between ordinary XLA operations."""

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import (
    add,
    affine,
    assert_close,
    assert_equal,
    compilations,
    executions,
    fill,
    over,
    pending_hlo,
    xla,
)

from torch_xla_triton import _C


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, inside, other=float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), inside)


@triton.jit
def matmul(a, b, out, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        total = tl.dot(
            tl.load(a + rows * K + k[None, :]), tl.load(b + k[:, None] * N + columns), total
        )
    tl.store(out + rows * N + columns, total)


@triton.jit
def count(labels, counts, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(labels + index, index < n, other=0), 1, index < n)


@triton.jit
def swish(x, upstream, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < n)
    gate = tl.sigmoid(value)
    if upstream is None:
        result = value * gate
    else:
        result = tl.load(upstream + index, index < n) * gate * (1 + value * (1 - gate))
    tl.store(out + index, result, index < n)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        over(swish, x, x, None, out)
        return out

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        over(swish, x, x, upstream.contiguous(), out)
        return out


def test_vector_add_is_one_lazy_node_in_one_graph(clean_graph):
    x = torch.randn(5000)
    on_device = xla(x)
    before = executions()
    out = torch.empty_like(on_device)
    over(add, out, on_device, on_device.sin(), out, block=1024)
    loss = out.sum()
    assert executions() == before
    hlo = pending_hlo(loss)
    assert hlo.count('custom_call_target="triton_kernel_call"') == 1
    assert '"name" = "add"' in hlo
    assert "f32[5000]{0} broadcast" not in hlo

    torch_xla.sync()
    assert executions() == before + 1
    assert_close(out, x + x.sin())
    assert_close(loss, (x + x.sin()).sum(), atol=1e-2, rtol=1e-4)


def test_softmax():
    x = torch.randn(13, 781)
    out = torch.empty(13, 781, device="xla")
    softmax[(13,)](xla(x) * 3, out, 781, BLOCK=1024)
    assert_close(out.sqrt(), (x * 3).softmax(-1).sqrt())


def test_bf16_matmul_with_more_than_48_kb_of_shared_memory():
    a, b = torch.randn(256, 256).bfloat16(), torch.randn(256, 128).bfloat16()
    out = torch.empty(256, 128, dtype=torch.bfloat16, device="xla")
    compiled = matmul[(2, 1)](-xla(a), xla(b), out, 128, 256, TILE=128, DEPTH=64, num_stages=3)
    assert compiled.metadata.shared > 48 * 1024
    assert_close(-out, a.double() @ b.double(), atol=1e-2, rtol=1e-2)


def test_large_shared_memory_in_a_command_buffer():
    a = torch.randn(256, 256).bfloat16() / 16
    expected, value = a, xla(a)
    for _ in range(6):
        out = torch.empty_like(value)
        matmul[(2, 2)](value, xla(a), out, 256, 256, TILE=128, DEPTH=64, num_stages=3)
        expected, value = (expected.float() @ a.float()).bfloat16(), out
    assert_close(value, expected, atol=5e-3, rtol=5e-2)


def test_atomics_in_place():
    labels, start = torch.randint(0, 17, (3000,)), torch.randint(1, 9, (17,), dtype=torch.int32)
    counts = xla(start) * 2
    over(count, labels, xla(labels), counts)
    assert_equal(counts + 1, 2 * start + torch.bincount(labels) + 1)


def test_a_model_trains_and_stops_compiling(clean_graph):
    def train(device, activation):
        torch.manual_seed(1)
        first, second = torch.nn.Linear(8, 32).to(device), torch.nn.Linear(32, 1).to(device)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.05)
        losses, compiled = [], []
        for _ in range(12):
            x = torch.randn(16, 8).to(device)
            optimizer.zero_grad()
            loss = (second(activation(first(x))) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            losses.append(loss.item())
            compiled.append(compilations())
        return losses, compiled

    losses, compiled = train("xla", Swish.apply)
    expected, _ = train("cpu", torch.nn.functional.silu)
    assert losses == pytest.approx(expected, rel=2e-2)
    assert losses[-1] < losses[0] / 2
    assert compiled[2] == compiled[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("batched", [False, True])
def test_a_repeated_graph_replays_from_a_cuda_graph(clean_graph, batched):
    start = torch.randn(64)
    x = xla(start)
    before, calls = _C.gpu_handler_calls(), []
    for _ in range(8):
        for _ in range(50):
            over(affine, x, x, x, 1.0, 0.5)
            if not batched:
                x.clamp_(min=-100)
        torch_xla.sync()
        torch_xla.core.xla_model.wait_device_ops()
        calls.append(_C.gpu_handler_calls())
    # A batch counts each distinct launch once.
    assert calls[0] - before >= (1 if batched else 50)
    assert calls[-1] == calls[-4]
    assert_close(x, start + 200, atol=1e-3, rtol=0)


def test_a_chain_of_launches_follows_new_input_buffers(on_gpu):
    links = 200 if on_gpu else 8
    held = []  # So that no address comes round again.
    for _ in range(4):
        x = torch.randint(1, 100, (300,)).float()
        held.append(value := xla(x))
        step = value
        for _ in range(links):
            out = torch.empty_like(value)
            over(add, out, value, step, out)
            value = out.abs()  # Keeps the launches out of a batch.
        value = value * 2
        torch_xla.sync()
        held.append(value)
        assert_equal(value, x * 2 * (links + 1))


def test_the_grid_is_in_the_graph_hash():
    def filled(programs):
        out = torch.zeros(64, device="xla")
        fill[(programs,)](out, 1.0, 64, BLOCK=16)
        return out.sum()

    together = [filled(1), filled(4)]
    torch_xla.sync()
    assert [total.item() for total in together] == [16, 64]
    assert [filled(1).item(), filled(4).item()] == [16, 64]


def test_the_kernel_and_the_order_of_operands_are_in_the_graph_hash():
    @triton.jit
    def subtract(a, b, out):
        tl.store(out, tl.load(a) - tl.load(b))

    @triton.jit
    def multiply(a, b, out):
        tl.store(out, tl.load(a) * tl.load(b))

    a, b = xla([6.0]), xla([2.0])
    results = []
    for kernel, first, second in (subtract, a, b), (subtract, b, a), (multiply, a, b):
        out = torch.empty_like(a)
        kernel[(1,)](first, second, out)
        torch_xla.sync()
        results.append(out.item())
    assert results == [4, -4, 12]
