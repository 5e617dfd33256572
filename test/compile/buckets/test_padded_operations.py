"""Our own operations in a padded graph, whose padding is poisoned."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from padded_calls import assert_all_padded, count, padding_at_once
from support import assert_equal, counter
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BertConfig, BertModel

from torch_xla_triton.compile.buckets import steps
from torch_xla_triton.ops import flash_attention

# Every dimension that has one of these sizes is one that changes.
BATCH, LENGTH, KEYS = 3, 21, 37
sweep = pytest.mark.sweep


def run(function, inputs, device, changing=(), dtype=None):
    """The results, and the gradients of the floats among `inputs`."""
    inputs = [
        x.to(device, dtype, copy=True).requires_grad_() if x.is_floating_point() else x.to(device)
        for x in inputs
    ]
    for x in inputs:
        for dim, size in enumerate(x.shape):
            if size in changing:
                torch._dynamo.maybe_mark_dynamic(x, dim)
    torch.manual_seed(1)
    result = function(*inputs)
    grads = []
    if result.requires_grad:
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
        floats = [x for x in inputs if x.requires_grad]
        grads = torch.autograd.grad(result, floats, weights.to(device, result.dtype))
    # The next draw shows whether as many keys were used.
    after = torch.rand(2, device=device)
    torch_xla.sync()
    return [x.detach().cpu() for x in (result, *grads)], after.cpu()


def padded(function, inputs, changing=(BATCH, LENGTH, KEYS)):
    with padding_at_once():
        results = run(torch.compile(function, fullgraph=True), inputs, "xla", changing)
        assert_all_padded()
    return results


def assert_near(actual, expected, tolerance):
    for ours, own in zip(actual, expected, strict=True):
        assert ours.shape == own.shape
        assert (ours.double() - own).norm() <= tolerance * own.norm()


def plain_attention(q, k, v, attn_mask=None, is_causal=False, **options):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[3] ** -0.5
    if softcap := options.get("softcap"):
        scores = (scores / softcap).tanh() * softcap
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    shown = behind.abs() < options.get("sliding_window", 1 << 20)
    shown &= (behind >= 0) | (not is_causal)
    if (ids := options.get("sequence_ids")) is not None:
        shown = shown & (ids[:, None, :, None] == ids[:, None, None])
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        shown = shown & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    scores = scores.masked_fill(~shown, -torch.inf)
    if (sinks := options.get("sinks")) is not None:
        column = sinks[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, column], 3).softmax(3)[..., :-1] @ v
    return scores.softmax(3) @ v


def shown(*shape):
    mask = torch.rand(shape) < 0.7
    mask[..., 0] = True
    return mask


def queries_keys_values(queries, keys, batch=BATCH):
    shapes = (batch, 2, queries, 8), (batch, 1, keys, 8), (batch, 1, keys, 8)
    return [torch.randn(shape).half() for shape in shapes]


# The lengths, the options that are tensors, and the others.
ATTENTION = {
    "causal": (LENGTH, LENGTH, dict, {"is_causal": True, "heads_last": True}),
    "cross": (LENGTH, KEYS, dict, {}),
    "bias": (
        *(LENGTH, KEYS),
        lambda: {"attn_mask": torch.randn(1, 2, LENGTH, KEYS).half(), "sinks": torch.randn(2)},
        {},
    ),
    "mask": (LENGTH, KEYS, lambda: {"attn_mask": shown(BATCH, 1, LENGTH, KEYS)}, {}),
    "key_mask": (LENGTH, KEYS, lambda: {"attn_mask": shown(BATCH, 1, 1, KEYS)}, {}),
    "large_key_bias": (
        *(LENGTH, KEYS),
        lambda: {"attn_mask": (torch.randn(BATCH, 1, 1, KEYS) + 200).half()},
        {"softcap": 2.0},
    ),
    "causal_with_few_keys": (KEYS, LENGTH, dict, {"is_causal": True}),
    "causal_with_many_keys": (LENGTH, KEYS, dict, {"is_causal": True}),
    "window": (LENGTH, LENGTH, dict, {"sliding_window": 5}),
    "packed": (
        *(LENGTH, LENGTH),
        lambda: {"sequence_ids": torch.randint(3, (BATCH, LENGTH)).sort().values},
        {"is_causal": True},
    ),
    "decoding": (1, KEYS, dict, {}),
    "fixed_keys": (LENGTH, 16, dict, {}),
}


@pytest.mark.parametrize(
    "name",
    [n if n in ("causal", "cross") else pytest.param(n, marks=sweep) for n in ATTENTION],
)
def test_attention(name):
    queries, keys, make_extras, options = ATTENTION[name]
    extras = make_extras()
    names, inputs = list(extras), [*queries_keys_values(queries, keys), *extras.values()]

    def through(attention):
        return lambda q, k, v, *rest: attention(
            q, k, v, enable_gqa=True, **dict(zip(names, rest, strict=True)), **options
        )

    expected, _ = run(through(plain_attention), inputs, "cpu", dtype=torch.float64)
    assert_near(padded(through(flash_attention), inputs)[0], expected, 4e-3)


@sweep
def test_dropout_in_attention_is_that_of_the_true_shape():
    def attend(q, k, v):
        return flash_attention(q, k, v, dropout_p=0.4, enable_gqa=True)

    inputs = queries_keys_values(LENGTH, KEYS)
    expected, next_draw = run(attend, inputs, "xla")
    actual, our_next_draw = padded(attend, inputs)
    assert_near(actual, [x.double() for x in expected], 2e-3)
    assert_equal(our_next_draw, next_draw)


@pytest.mark.gpu
@pytest.mark.parametrize("has_padded_backward", [True, False])
def test_cudnn_in_a_bucket(has_padded_backward, monkeypatch, fresh_nodes):
    """An exact backward pass is Triton's, and reads the log-sums that cuDNN has saved."""
    if not has_padded_backward:
        monkeypatch.delitem(steps._rules, "torch_xla_triton::attention_backward")
    inputs = queries_keys_values(125, 125)

    def attend(q, k, v, attention=flash_attention):
        return attention(q, k, v, is_causal=True, enable_gqa=True)

    expected, _ = run(lambda *x: attend(*x, plain_attention), inputs, "cpu", dtype=torch.float64)
    with padding_at_once():
        actual, _ = run(torch.compile(attend, fullgraph=True), inputs, "xla", (BATCH, 125))
        assert count("TritonPaddedCalls") == 1 + has_padded_backward
        if not counter("TritonCudnnAttentions"):
            pytest.skip("needs cuDNN's attention")
    assert_near(actual, expected, 4e-3)


RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "randn": lambda x: x + torch.randn(x.shape, device=x.device),
    "bernoulli": lambda x: torch.bernoulli(x.detach().sigmoid()),
    "randint_below_a_size": lambda x: torch.randint(x.shape[1], x.shape, device=x.device),
    "randperm": lambda x: torch.randperm(x.shape[1], device=x.device),
    "dropout_of_rows": lambda x: F.dropout(x.flatten(0, 1), 0.3),
    "dropout_of_a_transpose": lambda x: F.dropout(x.mT, 0.3),
    "rand": lambda x: torch.rand(x.shape[::-1], device=x.device),
    "randint": lambda x: torch.randint(-3, 99, x.shape, device=x.device),
    "rand_like": lambda x: torch.rand_like(x.mT),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randint_like": lambda x: torch.randint_like(x, 7),
    "normal": lambda x: torch.normal(x.detach(), x.detach()[0].abs()),
    "normal_": lambda x: torch.empty_like(x).normal_(1, 2),
    "uniform_": lambda x: torch.empty_like(x).uniform_(1, 2),
    "exponential_": lambda x: torch.empty_like(x).exponential_(2),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.3),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.3),
    "dropout1d": lambda x: F.dropout1d(x, 0.5),
    "multinomial_of_rows": lambda x: torch.multinomial(x.detach().flatten(0, 1).exp(), 2),
    "multinomial": lambda x: torch.multinomial(x.detach()[0, :, 0].exp(), 9, replacement=True),
}


@pytest.mark.parametrize(
    "name", [n if i < 4 else pytest.param(n, marks=sweep) for i, n in enumerate(RANDOM)]
)
def test_random_numbers_are_those_of_the_true_shape(name):
    inputs = [torch.randn(BATCH, LENGTH, 4)]
    torch.compiler.reset()
    expected = run(torch.compile(RANDOM[name], fullgraph=True), inputs, "xla")
    torch.testing.assert_close(padded(RANDOM[name], inputs), expected)


def test_cross_entropy_of_padded_rows():
    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=2)

    inputs = [torch.randn(BATCH, LENGTH, 6), torch.randint(6, (BATCH, LENGTH))]
    torch.testing.assert_close(padded(loss, inputs)[0], run(loss, inputs, "cpu")[0])


@sweep
def test_cross_entropy_of_padded_classes():
    """As in answering questions, where a position past the end is ignored."""

    def losses(logits, targets):
        return F.cross_entropy(logits, targets, ignore_index=logits.shape[1], reduction="none")

    inputs = [torch.randn(BATCH, LENGTH), torch.tensor([4, LENGTH, LENGTH - 1])]
    torch.testing.assert_close(padded(losses, inputs)[0], run(losses, inputs, "cpu")[0])
    inputs[1][0] = LENGTH + 1
    with pytest.raises(RuntimeError, match=f"{LENGTH + 1} is out of bounds for {LENGTH} classes"):
        padded(losses, inputs)


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_max_pool(needs_gradient):
    def pool(x):
        return F.max_pool2d(x if needs_gradient else x.detach(), 3, 2, 1)

    inputs = [torch.randn(BATCH, 2, LENGTH, KEYS) - 3]
    torch.testing.assert_close(padded(pool, inputs)[0], run(pool, inputs, "cpu")[0])


def test_max_pool_of_volumes_without_a_gradient():
    inputs = [torch.randn(BATCH, 2, LENGTH, 4, 4)]
    actual, _ = padded(lambda x: F.max_pool3d(x.detach(), 2), inputs)
    assert_equal(actual[0], F.max_pool3d(inputs[0], 2))


@sweep
def test_grouped_products():
    def product(rows, weights, ends):
        return torch._grouped_mm(rows.flatten(0, 1), weights, ends)

    def on_cpu(rows, weights, ends):
        groups = rows.flatten(0, 1).tensor_split(ends[:-1].tolist())
        return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=True)])

    ends = torch.tensor([20, BATCH * LENGTH], dtype=torch.int32)
    inputs = [torch.randn(BATCH, LENGTH, 8).bfloat16(), torch.randn(2, 8, 16).bfloat16(), ends]
    expected, _ = run(on_cpu, inputs, "cpu", dtype=torch.float64)
    assert_near(padded(product, inputs)[0], expected, 1e-2)


@sweep
def test_bert_with_dropout_and_a_padding_mask():
    config = BertConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model = BertModel(config, add_pooling_layer=False).half().to("xla")

    def encode(embeddings, mask):
        return model(inputs_embeds=embeddings, attention_mask=mask).last_hidden_state

    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [9], [2]])).long()
    inputs = [torch.randn(BATCH, LENGTH, 16).half(), mask]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected, _ = run(encode, inputs, "xla")
        assert_near(padded(encode, inputs)[0], [x.double() for x in expected], 5e-3)
