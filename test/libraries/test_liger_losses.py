"""Liger's losses. Most compute gradients in the forward pass, over their own input."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from library_check import FLOAT32, TF32, assert_all_near, both_dtypes, check
from liger_kernel.transformers import functional as liger
from support import compilations

import torch_xla_triton

IGNORED = -100


@pytest.fixture
def sizes(on_gpu):
    """Tokens, hidden size and vocabulary. The fused losses take several chunks, the last short."""
    return (75, 520, 2003) if on_gpu else (7, 12, 21)


def labels_for(tokens, vocabulary, ignored=2):
    labels = torch.randint(vocabulary, (tokens,))
    labels[torch.randperm(tokens)[:ignored]] = IGNORED
    return labels


def log_probabilities(tokens, vocabulary, dtype):
    return torch.randn(tokens, vocabulary).log_softmax(-1).to(dtype)


def linear_layer(tokens, hidden, vocabulary, dtype):
    weight = torch.randn(vocabulary, hidden) / hidden**0.5
    return [torch.randn(tokens, hidden, dtype=dtype), weight.to(dtype)]


def jsd(log_q, log_p, labels):
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    terms = log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)
    return terms.sum(-1)[labels != IGNORED].mean() / 2


@both_dtypes
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy(sizes, dtype, reduction):
    tokens, _, vocabulary = sizes
    check(
        lambda logits, labels: liger.liger_cross_entropy(logits, labels, reduction=reduction),
        lambda logits, labels: F.cross_entropy(logits, labels, reduction=reduction),
        [torch.randn(tokens, vocabulary, dtype=dtype)],
        [labels_for(tokens, vocabulary)],
    )


@both_dtypes
def test_fused_linear_cross_entropy(sizes, dtype, on_gpu):
    tokens, _, vocabulary = sizes
    check(
        lambda x, weight, bias, labels: liger.liger_fused_linear_cross_entropy(
            x, weight, labels, bias
        ),
        lambda x, weight, bias, labels: F.cross_entropy(F.linear(x, weight, bias), labels),
        [*linear_layer(*sizes, dtype), torch.randn(vocabulary, dtype=dtype)],
        [labels_for(tokens, vocabulary)],
        tolerance=TF32 if on_gpu else FLOAT32,
    )


def test_fused_linear_cross_entropy_under_openxla_and_then_a_replay(sizes, on_gpu):
    tokens, _, vocabulary = sizes
    check(
        torch.compile(liger.liger_fused_linear_cross_entropy, backend="openxla"),
        lambda x, weight, labels: F.cross_entropy(F.linear(x, weight), labels),
        linear_layer(*sizes, torch.float32),
        [labels_for(tokens, vocabulary)],
        tolerance=TF32 if on_gpu else FLOAT32,
    )
    total = torch.zeros((), device="xla")
    step = torch_xla_triton.replay(lambda x: total.add_(x).clone())
    assert [step(torch.tensor(2.0).to("xla")).item() for _ in range(4)] == [2, 4, 6, 8]


@both_dtypes
def test_jsd(sizes, dtype):
    tokens, _, vocabulary = sizes
    check(
        liger.liger_jsd,
        jsd,
        [log_probabilities(tokens, vocabulary, dtype)],
        [log_probabilities(tokens, vocabulary, dtype), labels_for(tokens, vocabulary)],
    )


@both_dtypes
def test_fused_linear_jsd(sizes, dtype, on_gpu):
    def reference(x, weight, teacher_x, teacher_weight, labels):
        student, teacher = F.linear(x, weight), F.linear(teacher_x, teacher_weight)
        return jsd(student.log_softmax(-1), teacher.log_softmax(-1), labels)

    tokens, _, vocabulary = sizes
    check(
        liger.liger_fused_linear_jsd,
        reference,
        linear_layer(*sizes, dtype),
        [*linear_layer(*sizes, dtype), labels_for(tokens, vocabulary)],
        tolerance=TF32 if on_gpu else FLOAT32,
    )


@both_dtypes
def test_kl_div(sizes, dtype):
    tokens, _, vocabulary = sizes
    check(
        lambda log_q, p: liger.liger_kl_div(log_q, p, reduction="batchmean"),
        lambda log_q, p: (p * (p.log() - log_q)).sum() / tokens,
        [log_probabilities(tokens, vocabulary, dtype)],
        [log_probabilities(tokens, vocabulary, dtype).exp()],
    )


def test_a_changing_count_of_labels_stops_recompiling(clean_graph):
    """Liger reads the count on the host, and passes it to its kernel as a scalar."""
    tokens, hidden, vocabulary = 12, 16, 16
    x, weight = linear_layer(tokens, hidden, vocabulary, torch.float32)

    def step(ignored):
        labels = labels_for(tokens, vocabulary, ignored)
        leaf = x.to("xla").requires_grad_()
        loss = liger.liger_fused_linear_cross_entropy(leaf, weight.to("xla"), labels.to("xla"))
        loss.backward()
        torch_xla.sync()
        assert_all_near("loss", [loss], [F.cross_entropy(F.linear(x, weight), labels)], TF32)
        return compilations()

    counts = [step(ignored) for ignored in range(1, 7)]
    assert counts[-1] == counts[2]
