"""Trips to the CPU are counted and reported, and typical models make none."""

import warnings

import pytest
import torch
import torch_xla
from support import counter
from torch import distributions as D
from torch import nn
from torch_xla.debug import metrics

from torch_xla_triton.steps import reporting

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")

TRIPS = {
    "aten::special_airy_ai": torch.special.airy_ai,
    "aten::normal_functional": lambda x: x.clone().normal_(generator=torch.Generator()),
}


@pytest.mark.parametrize("name", TRIPS)
def test_each_trip_is_counted_and_a_read_is_none(name):
    x = torch.rand(5).to("xla")
    metrics.clear_counters()
    TRIPS[name](x).sum().item()
    assert metrics.executed_fallback_ops() == [name]
    assert metrics.counter_value(name) == metrics.counter_value("TritonCpuTrips") == 1


def test_a_trip_in_each_step_gets_one_warning(monkeypatch):
    monkeypatch.setattr(reporting, "warned_of_trips", set())
    x = torch.rand(5).to("xla")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.special.bessel_j0(x)
        for _ in range(12):
            x.sum().item()
            torch.special.airy_ai(x)
    [warning] = [each for each in caught if "on the CPU" in str(each.message)]
    assert "aten::special_airy_ai" in str(warning.message) and warning.filename == __file__


def test_a_trip_in_a_compiled_function_prints_nothing(fresh_compiler, capfd):
    def function(x):
        return torch.special.airy_ai(x.exp()) * 2

    x = torch.rand(5)
    torch.testing.assert_close(torch.compile(function)(x.to("xla")).cpu(), function(x))
    assert "Analysis" not in capfd.readouterr().err


class GraphNetwork(nn.Module):
    """Attention over each node's edges, and then the mean and maximum of each graph's nodes."""

    def __init__(self):
        super().__init__()
        self.values, self.scores, self.head = nn.Linear(6, 8), nn.Linear(16, 1), nn.Linear(16, 1)

    def forward(self, x, edges, graphs, labels):
        def reduced(rows, index, count, how):
            index = index[:, None].expand_as(rows)
            start = rows.new_zeros(count, rows.shape[1])
            return start.scatter_reduce(0, index, rows, how, include_self=False)

        x, (sources, targets) = self.values(x), edges
        scores = self.scores(torch.cat([x[sources], x[targets]], 1)).tanh()
        weights = (scores - reduced(scores, targets, len(x), "amax")[targets]).exp()
        weights = weights / reduced(weights, targets, len(x), "sum")[targets]
        x = x + reduced(weights * x[sources], targets, len(x), "sum")
        pooled = torch.cat([reduced(x, graphs, len(labels), how) for how in ("mean", "amax")], 1)
        return nn.functional.huber_loss(self.head(pooled)[:, 0], labels)


class Autoencoder(nn.Module):
    """Of counts, with a normal, a gamma and a Dirichlet latent."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 12), nn.Linear(9, 6)

    def forward(self, counts):
        mean, *positive = self.encoder(counts.log1p()).chunk(4, 1)
        spread, shape, shares = (nn.functional.softplus(each) + 0.5 for each in positive)
        ones = torch.ones_like(mean)
        posteriors = D.Normal(mean, spread), D.Gamma(shape, ones), D.Dirichlet(shares)
        priors = D.Normal(0 * ones, ones), D.Gamma(ones, ones), D.Dirichlet(ones)
        rates = self.decoder(torch.cat([each.rsample() for each in posteriors], 1)).exp()
        divergence = sum(
            D.kl_divergence(*pair).sum() for pair in zip(posteriors, priors, strict=True)
        )
        return (divergence - D.Poisson(rates).log_prob(counts).sum()) / len(counts)


def losses_of(model, inputs, device, steps):
    model, inputs = model.to(device), [each.to(device) for each in inputs]
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
    metrics.clear_counters()
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(*inputs)).backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    assert not metrics.executed_fallback_ops() and not metrics.counter_value("TritonCpuTrips")
    return torch.tensor(losses)


def test_a_graph_network_trains_with_no_trip():
    inputs = torch.randn(20, 6), torch.randint(20, (2, 50)), torch.arange(20) // 5, torch.randn(4)
    losses = []
    for device in "cpu", "xla":
        torch.manual_seed(1)
        losses.append(losses_of(GraphNetwork(), inputs, device, 4))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
    assert losses[1][-1] < losses[1][0]


def test_a_variational_autoencoder_trains_with_no_trip(monkeypatch):
    # Its checks of arguments are reads, each of which would be a graph.
    monkeypatch.setattr(D.Distribution, "_validate_args", False)
    losses = losses_of(Autoencoder(), [torch.poisson(torch.full((64, 6), 4.0))], "xla", 12)
    assert losses[-3:].mean() < 0.8 * losses[0]


@pytest.mark.parametrize("number", [1.0, 0.1])
def test_comparing_two_numbers_of_different_dtypes_is_a_read(number):
    values = torch.tensor([number, 0.0])
    pair = values.to("xla").sum(), values.to("xla").bfloat16().sum()
    before = counter("TritonCpuTrips")
    assert torch.equal(*pair) == torch.equal(values.sum(), values.bfloat16().sum())
    assert counter("TritonCpuTrips") == before
