"""Compiled functions whose sizes change, against the CPU, with poisoned padding."""

import copy
from unittest import mock

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
from compile.buckets.padded_calls import (
    assert_all_padded,
    count,
    padding_at_once,
    with_changing_sizes,
    without_a_rule,
)
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from torch_xla_triton.compile.buckets import edges, ladder, program, steps


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()
    torch_xla.sync()
    metrics.clear_all()
    with steps.poisoned():
        yield


def on_xla(values):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to("xla").requires_grad_(x.requires_grad), values
    )


def assert_close(actual, expected):
    actual = tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), actual)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def compilations():
    return count("UncachedCompile")


def with_gradients(function, *args):
    results = tree_leaves(function(*args))
    inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    ends = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(end.shape, generator=generator).to(end) for end in ends]
    gradients = torch.autograd.grad(ends, inputs, seeds) if ends else ()
    torch_xla.sync()
    return [*results, *gradients]


def check_once(function, *args, dims=None):
    expected = with_gradients(function, *copy.deepcopy(args))
    with padding_at_once():
        actual = with_gradients(torch.compile(function), *with_changing_sizes(on_xla(args), dims))
    assert_close(actual, expected)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(11, 4), nn.LayerNorm(4)
        self.positions = nn.Parameter(torch.randn(50, 4))
        self.head = nn.Linear(4, 11)

    def forward(self, ids):
        x = self.norm(self.tokens(ids) + self.positions[: ids.shape[1]])
        logits = self.head((x @ x.mT).softmax(-1) @ x)
        chosen = logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])
        return -chosen.mean(), logits


def test_lengths_share_graphs_and_a_step_is_one_execution():
    reference = LanguageModel()
    model = copy.deepcopy(reference).to("xla")
    compiled = torch.compile(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (reference, model)]
    # The model has 50 positions, so that is the second bucket.
    for step, length in enumerate([7, 9, 32, 5, 17, 41, 50, 33, 20]):
        ids = torch.randint(11, (2, length))
        before = count("CachedCompile") + compilations()
        outputs = reference(ids), compiled(ids.to("xla"))
        for (loss, _), optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch_xla.sync()
        assert outputs[1][1].shape == (2, length, 11)
        assert_close(outputs[1], outputs[0])
        assert count("CachedCompile") + compilations() == before + 1, step
    assert compilations() == 3
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert_all_padded()


def test_a_result_is_an_ordinary_tensor():
    def function(x):
        y = (x * 2).cumsum(1)
        return y, y[:, 1:], x.t() + 1, (x + 1).view(-1)

    x = torch.randn(3, 5)
    with padding_at_once():
        actual = torch.compile(function)(*with_changing_sizes(on_xla([x])))
    assert_all_padded()
    for whole, part, *_ in (actual, expected := function(x)):
        part.mul_(3)
        whole[0] += 1
    assert [each.stride() for each in actual] == [each.stride() for each in expected]
    assert_close(actual, expected)


def test_a_padded_result_passes_through_a_graph_break():
    def function(ids, weight):
        hidden = weight[ids].tanh()
        torch._dynamo.graph_break()
        return hidden[:, 1:].square().mean()

    weight = torch.randn(7, 3, requires_grad=True)
    compiled, own = torch.compile(function), on_xla(weight)
    for length in (4, 6, 9, 14, 3):
        ids = torch.randint(7, (2, length))
        for loss in (losses := (function(ids, weight), compiled(ids.to("xla"), own))):
            loss.backward()
        torch_xla.sync()
        assert_close((losses[1], own.grad), (losses[0], weight.grad))
        weight.grad = own.grad = None
    assert compilations() == 2
    assert_all_padded()


def test_images_of_any_size_and_number():
    reference = nn.Sequential(
        nn.Conv2d(2, 3, 3, stride=2, padding=1),
        nn.BatchNorm2d(3),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.ConvTranspose2d(3, 2, 2, stride=2),
        nn.GroupNorm(1, 2),
    )
    model, x = copy.deepcopy(reference).to("xla"), torch.randn(3, 2, 9, 6, requires_grad=True)
    expected = with_gradients(lambda x, *_: reference(x), x, *reference.parameters())
    with padding_at_once():
        [x] = with_changing_sizes(on_xla([x]), lambda _: (0, 2, 3))
        actual = with_gradients(lambda x, *_: torch.compile(model)(x), x, *model.parameters())
    assert_all_padded()
    assert_close([*actual, *model.buffers()], [*expected, *reference.buffers()])


def test_a_graph_networks_nodes_and_edges():
    def function(nodes, sources, targets):
        messages = nodes.index_select(0, sources) * nodes[targets - len(nodes)]
        sums = torch.zeros_like(nodes).index_add(0, targets, messages)
        places = targets[:, None].expand_as(messages)
        return sums, nodes.scatter_add(0, places, messages).amax(0)

    nodes = torch.randn(6, 3, requires_grad=True)
    check_once(function, nodes, *torch.randint(6, (2, 13)).clone().unbind(), dims=lambda _: [0])
    assert_all_padded()


def test_positions_that_depend_on_the_true_size():
    def function(x, y):
        both = torch.cat([x, y, x[:, -2:]], 1)
        padded = functional.pad(both.flip(1).roll(2, 1), (1, 2), value=5.0)
        return padded / x.shape[1] ** 0.5, both[:, -1], both.reshape(-1, 2), both.t().flatten()[::3]

    check_once(function, *(torch.randn(2, n, requires_grad=True) for n in (5, 3)))
    assert_all_padded()


def test_a_tensor_that_is_looked_up_in_itself():
    """The first call runs exactly, and finds that the look-up has to be a live step."""
    compiled = torch.compile(lambda x: torch.searchsorted(x, x, right=True), dynamic=True)
    for length in (9, 5, 12):
        x = torch.randint(4, (length,)).sort().values
        with mock.patch.object(steps, "is_poisoning", False):  # Poison would be in sorted order.
            assert_close(compiled(x.to("xla")), torch.searchsorted(x, x, right=True))
        torch_xla.sync()


@pytest.mark.parametrize("changing", [0, 1])
def test_filling_rows_that_count_from_the_end(changing):
    x, rows = torch.randn(6, 5, requires_grad=True), torch.tensor([-1, 2, -6])
    check_once(lambda x, i: x.index_fill(0, i, 2), x, rows, dims=lambda t: [changing % t.dim()])
    assert_all_padded()


def test_live_steps_and_written_inputs():
    def function(x, total, scale):
        x.mul_(scale)
        total += (x * torch.arange(len(x), device="cpu").to(x.device)).sum()
        return x.softmax(0)

    compiled, totals = torch.compile(function), (torch.zeros(()), torch.zeros((), device="xla"))
    for length, scale in ((4, 0.5), (6, 1.5), (9, 2.5)):
        x = torch.randn(length)
        own = x.to("xla")
        assert_close((compiled(own, totals[1], scale), own), (function(x, totals[0], scale), x))
        torch_xla.sync()
    assert_close(totals[1], totals[0])
    assert_all_padded()


@torch.library.custom_op("test_buckets::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean()


centred.register_fake(torch.empty_like)
centred.register_autograd(lambda _, grad: centred(grad))


class CentredGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: centred(grad))


@pytest.mark.parametrize("step", [centred, CentredGradient.apply], ids=["forward", "backward"])
def test_an_operator_with_no_rule_runs_exactly(step):
    check_once(lambda x: step(x.view(-1).sin()).exp(), torch.randn(3, 5, requires_grad=True))
    assert without_a_rule() == ["test_buckets::centred"]
    assert count("TritonExactCalls") == 1


def test_a_checkpoint_around_a_compiled_function():
    compiled = torch.compile(lambda x: x.softmax(0).sin())
    for length in (3, 5, 3, 6):
        x = torch.randn(length, requires_grad=True)
        actual = with_gradients(lambda x: checkpoint(compiled, x, use_reentrant=False), on_xla(x))
        assert_close(actual, with_gradients(lambda x: x.softmax(0).sin(), x))
    assert_all_padded()


def test_a_checkpoint_of_a_call_from_before_the_size_changed():
    def step(function, *inputs):
        return [checkpoint(function, x, use_reentrant=False) for x in inputs]

    def function(x):
        return x.softmax(0).sin()

    compiled = torch.compile(function)
    for lengths in ((3, 3), (3, 5), (3, 6)):
        inputs = [torch.randn(length, requires_grad=True) for length in lengths]
        actual = with_gradients(lambda *x: step(compiled, *x), *on_xla(inputs))
        assert_close(actual, with_gradients(lambda *x: step(function, *x), *inputs))
    assert count("TritonPaddedCalls")


@pytest.mark.parametrize(
    "shapes",
    [[(3, 2), (5, 2), (3, 2), (7, 2)], [(3, 2), (5, 2), (7, 2), (6, 3), (5, 2)]],
    ids=["exact and padded", "a newer graph"],
)
def test_each_recomputation_runs_as_its_first_pass_did(shapes):
    def function(x):
        return x.softmax(0).sin()

    compiled, inputs = torch.compile(function), [torch.randn(s, requires_grad=True) for s in shapes]

    def step(*inputs):
        results = []
        for x in inputs:
            results.append(checkpoint(lambda x: compiled(compiled(x)), x, use_reentrant=False))
            torch_xla.sync()
        return results

    expected = with_gradients(lambda *xs: [function(function(x)) for x in xs], *inputs)
    assert_close(with_gradients(step, *on_xla(inputs)), expected)
    assert count("TritonPaddedCalls")


def test_a_checkpoint_of_a_first_batch_that_is_padded_at_once():
    def function(x, mask):
        return (x * mask).softmax(1).sin()

    compiled, x = torch.compile(function), torch.randn(2, 45, requires_grad=True)
    mask = (torch.arange(45) < torch.tensor([[45], [40]])).long()
    actual = with_gradients(
        lambda *args: checkpoint(compiled, *args, use_reentrant=False), *on_xla([x, mask])
    )
    assert_close(actual, with_gradients(function, x, mask))
    assert_all_padded()


def test_a_size_in_a_power():
    def function(x):
        return x ** x.shape[0], x.shape[0] ** x, (x * 1).pow_(x.shape[0] - 1), x**2

    compiled = torch.compile(function, fullgraph=True)
    for length in (3, 5, 4):
        x = torch.randn(length, requires_grad=True)
        assert_close(with_gradients(compiled, on_xla(x)), with_gradients(function, x))
    assert_all_padded()


def run_steps(compiled, *all_lengths):
    for lengths in all_lengths:
        sums = [compiled(torch.ones(n, 2, dtype=torch.int32).to("xla")) for n in lengths]
        torch_xla.sync()
        assert [each.item() for each in sums] == [2 * n for n in lengths]


@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_that_are_the_same_in_every_step_are_not_padded(dynamic):
    compiled = torch.compile(lambda x: x.sum(), dynamic=dynamic)
    run_steps(compiled, *[(3, 5, 7)] * 3)
    assert not count("TritonPaddedCalls")
    run_steps(compiled, [6], [9], [5])
    assert count("TritonPaddedCalls") == 3


def test_a_size_that_has_most_steps_gets_its_exact_graph(monkeypatch):
    monkeypatch.setattr(ladder, "_STEADY_STEPS", 3)
    run_steps(torch.compile(lambda x: x.sum()), [3], *[[5]] * 5, [6])
    assert (count("TritonPaddedCalls"), count("TritonExactCalls")) == (3, 3)


def test_the_setting_turns_buckets_off(monkeypatch):
    monkeypatch.setenv("TORCH_XLA_TRITON_BUCKETS", "Off")
    run_steps(torch.compile(lambda x: x.sum()), [3], [5], [6])
    assert (count("TritonPaddedCalls"), count("TritonExactCalls")) == (0, 2)


def test_full_batches_keep_their_graph_after_a_short_one():
    compiled = torch.compile(lambda x: x.sum())
    run_steps(compiled, *[[6]] * 3, [5], [6], [6], [4])
    assert (count("TritonPaddedCalls"), count("TritonExactCalls")) == (2, 0)


def test_compiled_autograd_refuses_padded_tensors(monkeypatch):
    monkeypatch.setattr(program, "_has_met_compiled_autograd", False)
    with padding_at_once():
        x = with_changing_sizes(on_xla(torch.randn(5, requires_grad=True)))
        loss = torch.compile(lambda x: x.sin().sum())(x)
    enabled = torch._dynamo.compiled_autograd._enable(torch.compile)
    with enabled, pytest.raises(RuntimeError, match="rounded-up sizes"):
        loss.backward()


def test_the_edges_of_a_graph_do_not_compile_it_again():
    """Its inputs are floats, and its loss is outside."""
    weight = torch.randn(3, 3, requires_grad=True)
    own, compiled = on_xla(weight), torch.compile(lambda x, w: (x @ w).softmax(0))
    for length in (4, 6, 9, 11):
        x, before = torch.randn(length, 3), compilations()
        for result in (x @ weight).softmax(0), compiled(x.to("xla"), own):
            result.square().sum().backward()
        torch_xla.sync()
        assert_close(own.grad, weight.grad)
        weight.grad = own.grad = None
    # Only the loss is new, where the forward and the backward pass have a graph each.
    assert compilations() - before <= 1 < count("TritonSplitGraphs")
    assert_all_padded()


def test_real_elements_that_equal_what_padding_is_filled_with():
    def function(x):
        orders = (x.sort(stable=True, descending=each) for each in (False, True))
        return (
            *orders,
            x.max(1),
            x.min(1),
            x.argmax(),
            x.topk(2, largest=False).values,
            x.median(1)[0],
        )

    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[-inf] * 3, [inf] * 3, [1, nan, -nan], [nan, -inf, inf], [nan] * 3])
    with padding_at_once():
        actual = torch.compile(function)(*with_changing_sizes(on_xla([x])))
    assert_all_padded()
    actual, expected = [each.cpu() for each in tree_leaves(actual)], tree_leaves(function(x))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_sums_and_sizes_are_not_rounded_to_16_bits():
    def function(x):
        rows = functional.layer_norm(x, x.shape[1:])
        return x.mean(1), x / x.shape[1], rows, functional.mse_loss(x, rows)

    x = (torch.rand(2, 301) + 1).bfloat16()
    with padding_at_once():
        actual = torch.compile(function)(*with_changing_sizes(on_xla([x])))
    assert_all_padded()
    assert torch.equal(actual[1].cpu(), x / 301)
    torch.testing.assert_close([each.cpu() for each in actual], function(x), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("is_training", "affordable", "expected"),
    [
        (True, 1 << 30, [256, 256, 64, 256, 512]),
        (False, 1 << 30, [192, 192, 64, 256, 384]),
        (True, 0, [160, 160, 64, 256, 320]),
    ],
)
def test_the_ladder(monkeypatch, is_training, affordable, expected):
    monkeypatch.setattr(ladder, "_WORK_TO_START", 0)
    monkeypatch.setattr(ladder, "_AFFORDABLE_WORK", affordable)
    monkeypatch.setattr(ladder, "_WORK_TO_COMPILE", 0)
    compiled, capacities = torch.compile(lambda x: x.sin()), []
    for length in (9, 140, 130, 60, 250, 300):
        result = compiled(torch.empty(length, device="xla", requires_grad=is_training))
        capacities.append(edges.padded_value(result))
        torch_xla.sync()
    assert [len(each) for each in capacities[1:]] == expected


def test_a_loose_bucket_serves_until_it_has_wasted_a_compilation(monkeypatch):
    monkeypatch.setattr(ladder, "_WORK_TO_START", 0)
    monkeypatch.setattr(ladder, "_WORK_TO_COMPILE", 500)
    compiled, capacities = torch.compile(lambda x: x.sin()), []
    for length in (9, 250, 60, 50, 60, 50, 40, 250):
        result = compiled(torch.empty(length, device="xla", requires_grad=True))
        capacities.append(edges.padded_value(result))
        torch_xla.sync()
    assert [len(each) for each in capacities[1:]] == [256, 256, 256, 64, 64, 64, 256]
