"""Each operator raises where CUDA's stops with an assertion, and only there."""

import pytest
import torch
from compile.buckets.padded_calls import assert_all_padded, padding_at_once, with_changing_sizes
from failures import no_failure_is_left, raising  # noqa: F401
from support import assert_close
from torch.nn import functional as F

NAN = float("nan")


def rows(x, i):
    return x[:1].expand(len(i), -1) * 2


def grid(x, i):
    return i[:, None].expand(-1, x.shape[1])


def pixels(x, i, **options):
    return F.cross_entropy(x.t()[None, :, None, :3], i[None, None], **options)


# Each takes a matrix of 5 by 5 and three indices, which may not count from the end.
FROM_THE_START = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, grid(x, i)),
    "index_add": lambda x, i: x.index_add(0, i, rows(x, i)),
    "index_copy": lambda x, i: x.clone().index_copy_(0, i, rows(x, i)),
    "index_reduce": lambda x, i: x.index_reduce(0, i, rows(x, i), "amax"),
    "scatter": lambda x, i: x.clone().scatter_(0, grid(x, i), 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, grid(x, i), rows(x, i)),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, grid(x, i), rows(x, i), "mean"),
    "one_hot": lambda x, i: F.one_hot(i, len(x)),
    "cross_entropy": lambda x, i: F.cross_entropy(rows(x, i), i),
    "nll_loss": lambda x, i: F.cross_entropy(rows(x, i), i, weight=x[0].abs()),
    "nll_loss2d": pixels,
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:3], i),
    "max_unpool2d": lambda x, i: F.max_unpool1d(x[:1, :3], i[None], 1, 2),
}
FROM_EITHER_END = {
    "index": lambda x, i: x[:, i.int()],
    "index_put": lambda x, i: x.index_put((i, i), x[0, 0]),
    "index_fill": lambda x, i: x.index_fill(1, i, 3.0),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, rows(x, i)[:, 0]),
}
INDEXED = FROM_THE_START | FROM_EITHER_END


def check_indices(name, call):
    x, low = torch.randn(5, 5), -5 if name in FROM_EITHER_END else 0
    for bad in (5, low - 1):
        with raising(rf"(?s){name}: \w+ {bad} is out of bounds .*\b5\b"):
            call(x.to("xla"), torch.tensor([1, bad, 2]).to("xla")).cpu()
    good = torch.tensor([4, low, 2])
    assert_close(call(x.to("xla"), good.to("xla")), INDEXED[name](x, good))


@pytest.mark.parametrize("name", INDEXED)
def test_indices(name):
    check_indices(name, INDEXED[name])


IN_EVERY_RUN = ("index", "one_hot", "cross_entropy")
WITHOUT_A_RULE = ("embedding_bag", "index_reduce", "multi_margin_loss", "max_unpool2d")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in IN_EVERY_RUN else pytest.mark.sweep)
        for name in INDEXED
        if name not in WITHOUT_A_RULE
    ],
)
def test_indices_in_a_bucket(name):
    """5 is inside the padding, which holds huge indices."""
    with padding_at_once():
        compiled = torch.compile(INDEXED[name])
        check_indices(name, lambda *tensors: compiled(*with_changing_sizes(tensors)))
    assert_all_padded()


@pytest.mark.parametrize("name", ["embedding", "gather", "index", "cross_entropy", "nll_loss2d"])
def test_a_gradient_raises_though_its_loss_is_never_read(name):
    x = torch.randn(5, 5).to("xla").requires_grad_()
    INDEXED[name](x, torch.tensor([1, 255, 2]).to("xla")).sum().backward()
    with raising("255 is out of bounds"):
        x.grad.cpu()


def test_ignored_targets_pass():
    x, targets = torch.randn(5, 5), torch.tensor([1, 255, 2])
    for loss in (pixels, lambda x, i, **options: F.cross_entropy(x[:3], i, **options)):
        actual = loss(x.to("xla"), targets.to("xla"), ignore_index=255)
        assert_close(actual, loss(x, targets, ignore_index=255))


def test_an_index_on_the_cpu_raises_at_once():
    with raising("index 7 is out of bounds for dimension 0 with size 4"):
        torch.arange(4).to("xla")[torch.tensor([7])]


def test_the_least_integer_is_no_index():
    with raising(f"index {-(2**63)} is"):
        torch.arange(4).to("xla")[[-(2**63)]].cpu()


# A function, values that pass, and values that fail with their messages.
VALUES = {
    "multinomial": (
        lambda p: p.multinomial(1),
        [[0, 1e30], [1e-30, 0]],
        {"such as nan": [[1, 1], [NAN, 1]], "-0.5": [[1, -0.5], [1, 1]], "sum": [[1, 1], [0, 0]]},
    ),
    "binary_cross_entropy": (
        lambda p: F.binary_cross_entropy(*p),
        [[0, 1], [1, 0.5]],
        {"input .* 1.5": [[0, 1.5], [0, 0]], "target .* -1": [[0, 1], [-1, 0]]},
    ),
    "bernoulli": (lambda p: p.bfloat16().bernoulli(), [0, 1], {"not 2": [0, 2]}),
    "normal": (lambda p: torch.normal(0.0, p.double()), [0, 1], {"not -0.25": [1, -0.25]}),
    "poisson": (torch.poisson, [0, 9], {"not -1": [0, -1]}),
    "masked_scatter": (
        lambda p: p.masked_scatter(p > 0, p[:2]),
        [1, 0, 1],
        {"selects 3 .* only 2": [1, 1, 1]},
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    function, good, bad = VALUES[name]
    assert function(torch.tensor(good).float().to("xla")).cpu().isfinite().all()
    for message, values in bad.items():
        with raising(f"{name}: .*{message}"):
            function(torch.tensor(values).float().to("xla")).cpu()


def test_padded_rows_need_not_be_distributions():
    weights = torch.eye(3)
    with padding_at_once():
        draw = torch.compile(lambda p: p.multinomial(1))
        given = with_changing_sizes([weights.to("xla"), (weights - 1).to("xla")], lambda _: [0])
        assert draw(given[0]).flatten().tolist() == [0, 1, 2]
        with raising("multinomial: .* -1"):
            draw(given[1]).cpu()
    assert_all_padded()
