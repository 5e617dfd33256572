"""Each distribution against its exact probabilities, out into its tails."""

import itertools
import math

import pytest
import torch
from support import assert_close, assert_equal, xla
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torch_xla.debug import metrics

N = 1 << 20
FLOATS = [
    torch.bfloat16,
    pytest.param(torch.float16, marks=pytest.mark.sweep),
    torch.float32,
    pytest.param(torch.float64, marks=pytest.mark.sweep),
]


def empty(dtype=torch.float32, count=N):
    return torch.empty(count, dtype=dtype, device="xla")


def assert_counts(counts, probabilities, total):
    """Each count is within five deviations. The constant allows for the skew of a rare event."""
    probabilities = torch.as_tensor(probabilities, dtype=torch.float64)
    expected = probabilities * total
    allowed = 5 * (expected * (1 - probabilities)).sqrt() + 3 * (probabilities % 1 > 0)
    errors = (torch.as_tensor(counts) - expected).abs()
    assert (errors <= allowed).all(), (counts, expected)


def assert_follows(samples, exact):
    """The samples are those of `exact`, rounded to their dtype."""
    samples = samples.detach().cpu().flatten()
    tail = torch.logspace(-6, -1, 11, dtype=torch.float64)
    shares = torch.cat([tail, torch.linspace(0.2, 0.8, 7), 1 - tail])
    points = exact.icdf(shares).to(samples.dtype)
    nexts = points.nextafter(torch.full_like(points, torch.inf))
    edges = (points.double() + nexts.double()) / 2
    # The ends of a dtype's range, and of a uniform's, take what would be rounded past them.
    last = torch.as_tensor(getattr(exact, "high", torch.inf)).to(samples.dtype)
    edges = edges[(nexts < last) & edges.isfinite() & (edges.abs() > 2**-23)]
    counts = torch.searchsorted(samples.double().sort().values, edges)
    assert_counts(counts, exact.cdf(edges), len(samples))


def exactly(kind, *parameters):
    return kind(*torch.tensor(parameters, dtype=torch.float64), validate_args=False)


CONTINUOUS = {
    "uniform_": (D.Uniform, -2.0, 3.0),
    "normal_": (D.Normal, 1.5, 0.25),
    "exponential_": (D.Exponential, 0.5),
    "cauchy_": (D.Cauchy, 1.0, 0.125),
    "log_normal_": (D.LogNormal, 0.5, 1.25),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, dtype):
    kind, *parameters = CONTINUOUS[name]
    metrics.clear_all()
    samples = getattr(empty(dtype), name)(*parameters).cpu()
    assert samples.dtype == dtype and not metrics.executed_fallback_ops()
    assert_follows(samples, exactly(kind, *parameters))
    assert samples.isfinite().all() or name == "cauchy_"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_ranges_are_open_at_their_end(dtype):
    unit = torch.rand(N, dtype=dtype, device="xla").cpu()
    assert unit.min() >= 0 and unit.max() < 1
    assert_follows(unit, exactly(D.Uniform, 0, 1))
    for low, high in (-1, 0), (100, 101), (-(2**-20), 0):
        values = empty(dtype).uniform_(low, high).cpu()
        assert values.min() >= low and values.max() < high
    assert empty(dtype).exponential_().cpu().min() > 0
    assert set(empty(dtype, 9).uniform_(3, 3).tolist()) == {3}


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.uint8, torch.int64], ids=str)
def test_bernoulli(dtype):
    for p in 0, 1e-4, 0.3, 1 - 1e-4, 1:
        for samples in empty(dtype).bernoulli_(p), empty(dtype).bernoulli_(xla([p], torch.float32)):
            assert samples.dtype == dtype
            assert_counts([(samples.cpu() == value).sum() for value in (0, 1)], [1 - p, p], N)
    if dtype.is_floating_point:
        p = torch.tensor([0, 1e-4, 0.5, 1], dtype=dtype)
        assert_counts(p.to("xla").expand(N, 4).bernoulli().cpu().double().sum(0), p, N)


def test_bernoulli_takes_probabilities_from_the_cpu_and_writes_views():
    mask = torch.zeros(2, 50, dtype=torch.bool, device="xla")
    mask[1, ::2].bernoulli_(torch.tensor(1.0))
    assert mask.tolist() == [[False] * 50, [True, False] * 25]


@pytest.mark.parametrize(
    ("dtype", "bounds", "low", "end"),
    [
        (torch.int64, (-3, 4), -3, 4),
        (torch.int64, (3 << 61,), 0, 3 << 61),
        (torch.int64, (-(1 << 63), 1 << 62), -(1 << 63), 1 << 62),
        (torch.int64, (-(1 << 63), None), -(1 << 63), 1 << 63),
        (torch.int64, (), 0, 1 << 63),
        (torch.int32, (-(1 << 31), 1 << 30), -(1 << 31), 1 << 30),
        (torch.int8, (-100, None), -100, 128),
        (torch.uint8, (), 0, 256),
        (torch.bool, (), 0, 2),
        (torch.bfloat16, (), 0, 257),
        (torch.float32, (), 0, (1 << 24) + 1),
    ],
)
def test_integers(dtype, bounds, low, end):
    count = 1 << 16
    samples = list(map(int, empty(dtype, count).random_(*bounds).tolist()))
    assert low <= min(samples) and max(samples) < end
    bins = end - low if end - low < 300 else 12
    for place in (lambda n: (n - low) * bins // (end - low)), (lambda n: n % bins):
        counts = torch.tensor(list(map(place, samples))).bincount(minlength=bins)
        assert_counts(counts, [1 / bins] * bins, count)


@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_integers_are_not_rounded_out_of_their_range():
    samples = torch.randint(1001, 1024, (999,), dtype=torch.bfloat16, device="xla")
    assert set(samples.tolist()) == set(range(1004, 1024, 4))


@pytest.mark.parametrize(("dtype", "p"), [(torch.bfloat16, 0.3), (torch.int64, 1e-9)], ids=str)
def test_geometric(dtype, p):
    samples = empty(dtype).geometric_(p).cpu().double()
    ends = (torch.tensor([0, 0.01, 0.5, 1, 3, 9], dtype=torch.float64) / p).ceil()
    assert_counts((samples[:, None] > ends).sum(0), (1 - p) ** ends, N)


def test_normal_with_tensors_and_complex_numbers():
    mean, spread = xla([[-5.0], [7.0]]), torch.full((N // 8,), 0.5, device="xla")
    assert_follows(torch.normal(mean, spread) - mean, exactly(D.Normal, 0, 0.5))
    assert_follows(torch.normal(2, spread.bfloat16()), exactly(D.Normal, 2, 0.5))
    assert_follows(torch.normal(spread, 3), exactly(D.Normal, 0.5, 3))
    for draw, exact in (
        (torch.randn, exactly(D.Normal, 0, 0.5**0.5)),
        (torch.rand, exactly(D.Uniform, 0, 1)),
    ):
        parts = torch.view_as_real(draw(N // 8, dtype=torch.complex64, device="xla").cpu())
        assert_follows(parts, exact)
        assert parts.T.corrcoef()[0, 1].abs() < 0.015


def test_permutations_are_equally_likely():
    orders = torch.ones(24000, 4, device="xla").multinomial(4).cpu()
    assert_counts(orders.unique(dim=0, return_counts=True)[1], [1 / 24] * 24, 24000)
    order = torch.randperm(1 << 16, device="xla").cpu()
    assert order.sort().values.equal(torch.arange(1 << 16))
    cells = (order >> 13) * 8 + (torch.arange(1 << 16) >> 13)
    assert_counts(cells.bincount(), [1 / 64] * 64, 1 << 16)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_multinomial_reaches_a_whole_vocabulary(dtype):
    weights = torch.full((32000,), 1 / 32000, dtype=dtype, device="xla")
    counts = weights.multinomial(N // 2, True).cpu().bincount(minlength=32000)
    assert counts.min() > 0 and counts.double().var() == pytest.approx(N / 64000, rel=0.05)
    assert weights.expand(64, -1).multinomial(1).cpu().unique().numel() >= 62


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_multinomial_follows_its_weights(dtype):
    weights = torch.tensor([0, 600, 0.05, 0, 300, 100, 0], dtype=dtype)
    p, rows = weights.double() / weights.double().sum(), N // 4
    many = weights.to("xla").expand(rows, -1)
    for samples in many.multinomial(1), many[:2].multinomial(rows // 2, True):
        assert_counts(samples.cpu().flatten().bincount(minlength=7), p, rows)
    first, second = many.multinomial(2).cpu().T
    pairs = (p[:, None] * p / (1 - p[:, None])).fill_diagonal_(0)
    assert_counts((first * 7 + second).bincount(minlength=49), pairs.flatten(), rows)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_distributions_by_rejection(dtype):
    count, values = 1 << 16, torch.arange(12.0, dtype=torch.float64)
    three = torch.full((count,), 3.0, dtype=dtype, device="xla")
    for samples, exact in (
        (torch.poisson(three), exactly(D.Poisson, 3)),
        (torch.binomial(three + 8, three / 12), exactly(D.Binomial, 11, 0.25)),
    ):
        assert samples.dtype == dtype and samples.is_xla
        assert_counts(
            (samples.cpu()[:, None] == values).sum(0), exact.log_prob(values).exp(), count
        )
    assert_follows(torch._standard_gamma(three / 3), exactly(D.Exponential, 1))


def test_each_way_of_rejection():
    """Each row has its own parameters."""
    count = 1 << 13

    def rows(*values):
        return torch.tensor(values)[:, None].repeat(1, count).to("xla")

    def assert_below(samples, edges, shares):
        assert_counts((samples[:, None] <= edges).sum(0), shares.clamp(max=1), count)

    def assert_discrete(samples, exact):
        values = torch.arange(int(exact.mean + 8 * exact.stddev) + 1.0).double()
        chosen = values.long()[:: len(values) // 40 + 1]
        assert_below(samples, chosen, exact.log_prob(values).exp().cumsum(0)[chosen])

    rates = 0.01, 9.9, 10, 700
    for rate, samples in zip(rates, torch.poisson(rows(*rates, 0)).cpu(), strict=False):
        assert_discrete(samples, exactly(D.Poisson, rate))
    trials, chances = (20, 40, 900, 1e6, 7, 7, 0), (0.5, 0.9, 0.7, 3e-6, 1, 0, 0.5)
    drawn = torch.binomial(rows(*trials), rows(*chances)).cpu()
    for *parameters, samples in zip(trials[:4], chances, drawn, strict=False):
        assert_discrete(samples, exactly(D.Binomial, *parameters))
    assert (drawn[4:] == torch.tensor([[7], [0], [0]])).all()
    shapes = 0.05, 0.9, 1, 500
    for shape, samples in zip(shapes, torch._standard_gamma(rows(*shapes)).cpu(), strict=True):
        edges = torch._standard_gamma(torch.full((40,), float(shape))).double().clamp(min=1e-30)
        assert_below(samples, edges, exactly(D.Gamma, shape, 1).cdf(edges))
    # The first of two shares has the distribution function x ** 0.3.
    shares, edges = torch._sample_dirichlet(rows(0.3, 1).T).cpu(), torch.rand(20)
    assert_below(shares[:, 0], edges, edges**0.3)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dropout_of_nearly_none_and_nearly_all(dtype):
    ones = torch.ones(N, dtype=dtype, device="xla")
    for p, inplace in itertools.product((1e-4, 1 - 1e-4), (False, True)):
        assert_counts((F.dropout(ones.clone(), p, inplace=inplace).cpu() == 0).sum(), p, N)
    assert_counts((F.dropout1d(ones.view(1, N, 1), 1e-4).cpu() == 0).sum(), 1e-4, N)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gumbel_softmax(dtype):
    logits, rows = torch.tensor([0, -1, -8, -2], dtype=dtype), N // 2
    samples = F.gumbel_softmax(logits.to("xla").expand(rows, -1), hard=True).cpu()
    assert samples.isfinite().all()
    assert_counts((samples > 0.5).sum(0)[2], logits.double().softmax(0)[2], rows)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_rrelu_and_its_gradient(training, inplace):
    x = torch.randn(1 << 16).to("xla").requires_grad_()
    y = F.rrelu(x.clone(), 0.1, 0.6, training, inplace)
    y.sum().backward()
    assert_close(y, x * x.grad)
    slopes, is_negative = x.grad.cpu(), x.cpu() < 0
    assert (slopes[~is_negative] == 1).all()
    if training:
        assert_follows(slopes[is_negative], exactly(D.Uniform, 0.1, 0.6))
    else:
        assert_close(slopes[is_negative], torch.tensor(0.35).expand(int(is_negative.sum())))


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "name", ["Normal", "Uniform", "Laplace", "Gumbel", "Cauchy", "Weibull", "Pareto", "LogNormal"]
)
def test_torch_distributions(name, compiled, fresh_compiler):
    kind = getattr(D, name)

    def draw(a, b):
        return kind(a, b, validate_args=False).rsample((N,))

    draw = torch.compile(draw) if compiled else draw
    assert_follows(draw(xla(0.5), xla(2.0)), exactly(kind, 0.5, 2))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_initializers_and_like_forms(dtype):
    weight = nn.Parameter(empty(dtype).view(1024, 1024))
    bound = math.sqrt(6 / 1024)
    assert_follows(nn.init.kaiming_normal_(weight), exactly(D.Normal, 0, bound / 3**0.5))
    assert_follows(nn.init.uniform_(weight, -0.25, 0.25), exactly(D.Uniform, -0.25, 0.25))
    assert nn.init.trunc_normal_(weight).double().std().item() == pytest.approx(0.8796, abs=0.005)
    assert_follows(torch.randn_like(weight.T), exactly(D.Normal, 0, 1))
    assert_follows(torch.rand_like(weight.long(), dtype=dtype), exactly(D.Uniform, 0, 1))
    assert_counts(torch.randint_like(weight, 2, 5).cpu().long().flatten().bincount()[2:], 1 / 3, N)


def test_results_go_into_out():
    order = torch.randperm(9, out=empty(torch.int64, 9))
    assert sorted(order.tolist()) == list(range(9)) != order.tolist()
    assert torch.bernoulli(xla([0.0, 1.0]), out=empty(count=2)).tolist() == [0, 1]


def test_tensors_with_no_elements_or_no_dimensions():
    for shape in (), (0, 3):
        x = torch.full(shape, 0.5, device="xla")
        for samples in torch.randn_like(x), x.bernoulli(), torch.normal(x), x.clone().random_(9):
            assert samples.cpu().shape == shape
    assert torch.ones(0, 3, device="xla").multinomial(2, True).cpu().shape == (0, 2)
    assert torch.ones(1, device="xla").multinomial(3, True).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.uniform_(2, 1),
        lambda x: x.half().uniform_(0, 1e6),
        lambda x: x.long().normal_(),
        lambda x: x.normal_(0, -1),
        lambda x: torch.normal(x, -1),
        lambda x: x.exponential_(0),
        lambda x: x.geometric_(1),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.bernoulli_(x.new_ones(2, 3)),
        lambda x: x.long().bernoulli(),
        lambda x: F.dropout(x.long()),
        lambda x: x.random_(3, 3),
        lambda x: x.byte().random_(300),
        lambda x: x.multinomial(4),
        lambda x: x.multinomial(0),
        lambda x: torch.randperm(300, dtype=torch.uint8, device=x.device),
    ],
)
def test_what_pytorch_refuses_raises_at_once(call):
    for device in "cpu", "xla":
        with pytest.raises(RuntimeError):
            call(x := torch.ones(3, device=device))
        assert_equal(x, torch.ones(3))
