"""Repeated modules, whose traces are copied, against the same program on the CPU."""

import copy
from collections import Counter

import architectures
import pytest
import torch
import transformers
from support import assert_close, counter
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torch_xla_triton.compile import partitioning
from torch_xla_triton.compile.tracing import repeats

pytestmark = pytest.mark.usefixtures("fresh_compiler", "full_precision")


class Layer(nn.Module):
    def __init__(self, ending=lambda self, x, y, shared: x + y):
        super().__init__()
        self.up, self.down, self.ending = nn.Linear(6, 8), nn.Linear(8, 6), ending
        self.register_buffer("total", torch.zeros(6))

    def forward(self, x, shared):
        hidden = self.up(x * shared).sin().mul_(2).tanh()
        return self.ending(self, x, self.down(hidden - hidden.mean(0)), shared)


class Stack(nn.Module):
    def __init__(self, layers, call=lambda index, layer, x, shared: layer(x, shared)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(layers), call
        self.shared = nn.Parameter(torch.randn(6))

    def forward(self, x):
        shared = self.shared.exp()
        for index, layer in enumerate(self.layers):
            x = self.call(index, layer, x, shared)
        return x


class Writing(Layer):
    def forward(self, x, shared):
        return super().forward(x.mul_(0.5), shared)


def keeping_input(index, layer, x, shared):
    return layer(x, shared) + x


def four(*args):
    return [Layer(*args) for _ in range(4)]


def partly_frozen():
    layers = four()
    layers[2].up.requires_grad_(False)
    return Stack(layers)


def several_results(self, x, y, shared):
    return x + y, y.t().cos(), y > 0, y.detach() * 2


def using_some(index, layer, x, shared):
    x, turned, mask, constant = layer(x, shared)
    turned = turned.detach() if index == 2 else turned
    return (x + turned.t() * mask).add_(constant)


def second_without_gradients(index, layer, x, shared):
    with torch.set_grad_enabled(index != 1):
        y = layer(x, shared)
    return x + y


def checkpointed(index, layer, x, shared):
    return checkpoint(layer, x, shared, use_reentrant=False)


def counting(self, x, y, shared):
    self.total.add_(y.detach().sum(0))
    return x + y


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Apart(Layer):
    def forward(self, x, shared):
        return super().forward(x, 1), shared.sin()


def using_the_first(index, layer, x, shared):
    x, unused = layer(x, Doubling.apply(shared))
    return x + unused.detach()


# Each with whether any call is copied.
STACKS = {
    "plain": (lambda: Stack(four()), True),
    "one layer, four times": (lambda: Stack([Layer()] * 4), True),
    "checkpoints": (lambda: Stack(four(), checkpointed), True),
    "partly frozen": (partly_frozen, True),
    "several results": (lambda: Stack(four(several_results), using_some), True),
    "no_grad around one": (lambda: Stack(four(), second_without_gradients), True),
    "one tensor twice": (
        lambda: Stack(four(), lambda i, layer, x, s: layer(x, x.contiguous() if i == 1 else x + s)),
        True,
    ),
    "an input that gets no gradient": (
        lambda: Stack([Apart() for _ in range(3)], using_the_first),
        False,
    ),
    "writes to a buffer": (lambda: Stack(four(counting)), False),
    "writes to its input": (lambda: Stack([Writing() for _ in range(3)], keeping_input), False),
    "other numbers": (
        lambda: Stack([Layer(lambda _, x, y, s, k=k: x + y * k) for k in (0.5, 0.25, 2, 2.0)]),
        False,
    ),
}


def results(model, forward, x):
    x = x.clone().requires_grad_()
    y = forward(x * 1)
    y.square().mean().backward()
    return [y, x.grad, *model.buffers(), *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("name", STACKS)
def test_values_and_gradients(name):
    build, is_copied = STACKS[name]
    model, x = build(), torch.randn(5, 6)
    on_xla = copy.deepcopy(model).to("xla")
    before = counter("TritonCopiedTraces"), counter("TritonCopiedTraceFailures")
    actual = results(on_xla, torch.compile(on_xla, fullgraph=True), x.to("xla"))
    assert (counter("TritonCopiedTraces") > before[0]) == is_copied
    assert counter("TritonCopiedTraceFailures") == before[1]
    expected = results(model, model, x)
    assert [value is None for value in actual] == [value is None for value in expected]
    pairs = [pair for pair in zip(actual, expected, strict=True) if pair[0] is not None]
    ours, theirs = (torch.cat([v.flatten() for v in side]) for side in zip(*pairs, strict=True))
    assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_each_copy_draws_its_own_mask_and_a_seed_repeats_them():
    def dropping(self, x, y, shared):
        return nn.functional.dropout(y * 0 + 1, 0.5)

    model = Stack(four(dropping), lambda i, layer, x, s: x + layer(x, s) * 2**i / 2).to("xla")
    compiled, sums = torch.compile(model), []
    with torch.no_grad():
        for _ in range(2):
            torch.manual_seed(3)
            sums.append(compiled(torch.zeros(200, 6, device="xla")).cpu())
    assert torch.equal(*sums)
    assert sums[0].unique().tolist() == list(range(16))


@pytest.mark.parametrize(
    ("kind", "dynamic"),
    [
        pytest.param(kind, dynamic, marks=[pytest.mark.sweep] * (dynamic or kind != "Bert"))
        for kind in ("Bert", "Llama", "GPT2", "checkpointed Llama")
        for dynamic in (False, True)
    ],
)
def test_the_graphs_have_the_operators_of_a_whole_trace(kind, dynamic, monkeypatch):
    how, _, kind = kind.rpartition(" ")
    config = getattr(transformers, f"{kind}Config")(**architectures.TEXT, use_cache=False)
    model = getattr(transformers, f"{kind}Model")(config).to("xla")
    ids, seen, partition = architectures.tokens()["input_ids"].to("xla"), [], partitioning.partition
    if how:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if how and dynamic:
        # `dynamic=True` would give each checkpoint its own symbols for floats, so none repeats.
        torch._dynamo.mark_dynamic(ids, [0, 1])
        dynamic = None

    def counted(*args, **kwargs):
        for module in (graphs := partition(*args, **kwargs)):
            values = ((n.target, tree_leaves(n.meta.get("val"))) for n in module.graph.nodes)
            seen.append(
                Counter(
                    (target, *(str((value.shape, value.stride())) for value in tensors))
                    for target, tensors in values
                    if not isinstance(target, str) and tensors and torch.is_tensor(tensors[0])
                )
            )
        return graphs

    monkeypatch.setattr(partitioning, "partition", counted)
    before = counter("TritonCopiedTraces")
    for _ in range(2):
        torch.compiler.reset()
        with torch.autocast("xla", torch.bfloat16):
            torch.compile(model, dynamic=dynamic)(ids)
        monkeypatch.setattr(repeats, "gather", lambda module: [])
    assert counter("TritonCopiedTraces") > before
    forward, backward, whole_forward, whole_backward = seen
    assert forward + backward == whole_forward + whole_backward
    # A view costs nothing, so the partitioner may put it in either graph.
    moved = (forward - whole_forward) + (whole_forward - forward)
    assert all(target.is_view for target, *_ in moved), moved
