"""Loops over chunks, as XLA gets them and by their results."""

import pytest
import torch
import torch_xla
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from support import assert_close
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torch_xla_triton.passes import chunks, pipeline
from torch_xla_triton.xla import proto

CHUNKS, ROWS, WIDTH, CLASSES = 4, 16, 8, 256


@pytest.fixture
def small_products(monkeypatch, full_precision, fresh_compiler):
    monkeypatch.setattr(chunks, "_MIN_PRODUCT_ELEMENTS", ROWS * CLASSES)


def added_barriers(*results):
    program = torch_xla._XLAC._get_xla_tensors_hlo_proto(list(results))

    def count(program):
        parts = proto.Module.FromString(program).computations
        return sum(each.opcode == "opt-barrier" for part in parts for each in part.instructions)

    return count(pipeline.rewrite(program).SerializeToString()) - count(program)


def fused_loss(x, weight, order=range(CHUNKS)):
    """Has both gradients by the time that it leaves a chunk."""
    x_gradient, weight_gradient = torch.zeros_like(x), torch.zeros_like(weight)
    for index in order:
        rows = slice(index * ROWS, (index + 1) * ROWS)
        scores = (x[rows] @ weight.t()).softmax(-1)
        x_gradient[rows] = scores @ weight
        weight_gradient = weight_gradient + scores.t() @ x[rows]
    return x_gradient, weight_gradient


def loss_of(x, weight):
    return F.linear(x, weight).logsumexp(-1).sum()


def checkpointed(x, weight):
    x, weight = x.requires_grad_(), weight.requires_grad_()
    loss = sum(checkpoint(loss_of, part, weight, use_reentrant=False) for part in x.chunk(CHUNKS))
    return loss, *torch.autograd.grad(loss, (x, weight))


def accumulated(x, weight, function=loss_of):
    weight.requires_grad_()
    for part in x.chunk(CHUNKS):
        function(part, weight).backward()
    return (weight.grad,)


def in_pairs(x, weight):
    halves = (half.chunk(CHUNKS) for half in x.chunk(2))
    return (sum(loss_of(torch.cat(pair), weight) for pair in zip(*halves, strict=True)),)


def over_classes(x, weight):
    return (torch.stack([(x @ part.t()).amax(-1) for part in weight.chunk(CHUNKS)]).amax(0),)


def needs_every_chunk_first(x, weight):
    products = [part @ weight.t() for part in x.chunk(CHUNKS)]
    peak = torch.stack([product.max() for product in products]).max()
    return (torch.cat([(product - peak).exp() @ weight for product in products]),)


def keeps_the_products(x, weight):
    return (torch.cat([part @ weight.t() for part in x.chunk(CHUNKS)]),)


def two_loops_in_opposite_orders(x, weight):
    return (*fused_loss(x, weight), *fused_loss(x, weight * 2, reversed(range(CHUNKS))))


def compiled_on_xla(function):
    compiled = torch.compile(function)
    return lambda x, *rest: (compiled if x.is_xla else function)(x, *rest)


WAITS = CHUNKS - 1
PROGRAMS = {
    "fused loss": (fused_loss, WAITS),
    "backwards": (lambda x, weight: fused_loss(x, weight, reversed(range(CHUNKS))), WAITS),
    "compiled": (compiled_on_xla(fused_loss), WAITS),
    "checkpointed": (checkpointed, 2 * WAITS),
    "accumulated": (accumulated, WAITS),
    "compiled body": (lambda *inputs: accumulated(*inputs, compiled_on_xla(loss_of)), WAITS),
    "in pairs": (in_pairs, WAITS),
    "over classes": (over_classes, WAITS),
    "opposite orders": (two_loops_in_opposite_orders, None),
    "needs every chunk first": (needs_every_chunk_first, 0),
    "keeps the products": (keeps_the_products, 0),
}


@pytest.mark.parametrize(("program", "barriers"), PROGRAMS.values(), ids=PROGRAMS)
def test_each_chunk_waits_for_the_one_before_if_it_can(program, barriers, small_products):
    inputs = torch.randn(CHUNKS * ROWS, WIDTH), torch.randn(CLASSES, WIDTH)
    actual = program(*(x.to("xla") for x in inputs))
    if barriers is not None:
        assert added_barriers(*actual) == barriers
    torch_xla.sync()
    for result, expected in zip(actual, program(*inputs), strict=True):
        assert_close(result.detach(), expected.detach(), rtol=1e-4, atol=1e-4)


def test_ligers_loss_with_launches_between_the_products(small_products):
    inputs = [torch.randn(shape) for shape in [(8 * ROWS, 32), (CLASSES, 32), (CLASSES,)]]
    target = torch.randint(CLASSES, (8 * ROWS,))
    x, weight, bias = on_xla = [each.to("xla").requires_grad_() for each in inputs]
    loss = LigerFusedLinearCrossEntropyLoss()(weight, x, target.to("xla"), bias)
    actual = loss, *torch.autograd.grad(loss, on_xla)
    assert added_barriers(*actual) == 7
    torch_xla.sync()
    loss = F.cross_entropy(F.linear(*(each.requires_grad_() for each in inputs)), target)
    for result, expected in zip(actual, (loss, *torch.autograd.grad(loss, inputs)), strict=True):
        assert_close(result.detach(), expected.detach(), rtol=1e-4, atol=1e-4)


def test_small_products_are_left_alone():
    inputs = torch.randn(CHUNKS * ROWS, WIDTH), torch.randn(CLASSES, WIDTH)
    assert added_barriers(*fused_loss(*(x.to("xla") for x in inputs))) == 0


@pytest.mark.gpu
def test_ligers_loss_never_holds_all_its_logits(clean_graph):
    tokens, hidden, classes = 8192, 1024, 32768
    x, weight = (
        torch.randn(rows, hidden).bfloat16().to("xla").requires_grad_()
        for rows in (tokens, classes)
    )
    target = torch.randint(classes, (tokens,)).to("xla")
    for _ in range(2):  # The first run also holds the buffers with which XLA tunes.
        x.grad = weight.grad = None
        torch.cuda.synchronize("xla")
        torch.cuda.reset_peak_memory_stats("xla")
        before = torch.cuda.memory_allocated("xla")
        LigerFusedLinearCrossEntropyLoss()(weight, x, target).backward()
        torch.cuda.synchronize("xla")
    all_logits = tokens * classes * x.element_size()
    assert torch.cuda.max_memory_allocated("xla") - before < 0.75 * all_logits
