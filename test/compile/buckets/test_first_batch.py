"""A first batch that is padded to its longest row is compiled for all lengths at once."""

import pytest
import torch
from support import assert_close, compilations, counter

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def pooled(batch, *, table):
    mask = batch["mask"][..., None]
    return (table[batch["ids"]] * mask).sum(1) / mask.sum(1)


def costs(function, lengths, shortened=5, side=1, **options):
    """For each call: the graphs that Dynamo and XLA have compiled, and whether it was padded."""

    def counts():
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return torch.tensor([graphs, compilations(), counter("TritonPaddedCalls")])

    compiled, table, found = torch.compile(function, **options), torch.randn(9, next(WIDTHS)), []
    for length in lengths:
        mask = torch.arange(length) < torch.tensor([[length], [length - shortened]])
        batch = {"ids": torch.randint(9, (2, length)), "mask": mask.long()}
        batch["mask"] = batch["mask"] if side == 1 else batch["mask"].flip(1)
        on_xla, before = {name: value.to("xla") for name, value in batch.items()}, counts()
        assert_close(compiled(on_xla, table=table.to("xla")), function(batch, table=table))
        assert not any(map(vars, on_xla.values()))
        found.append(tuple((counts() - before).tolist()))
    return found


# So that no test finds another's executables.
WIDTHS = iter(range(11, 99))
EXACT, PADDED = (1, 1, 0), (1, 1, 1)


@pytest.mark.parametrize("side", [1, -1])
def test_one_trace_and_one_graph_serve_all_lengths(side):
    assert costs(pooled, [45, 39, 45, 61], side=side) == [PADDED, *[(0, 0, 1)] * 3]


def test_a_length_that_stays_gets_its_exact_graph():
    assert costs(pooled, [45, 45, 45, 39]) == [PADDED, EXACT, (0, 0, 0), (0, 0, 1)]


@pytest.mark.parametrize(
    ("length", "options"), [(64, {}), (19, {}), (45, {"shortened": 0}), (45, {"dynamic": False})]
)
def test_any_other_first_batch_runs_exactly(length, options):
    assert costs(pooled, [length] * 2, **options) == [EXACT, (0, 0, 0)]


@pytest.mark.parametrize(
    "forbidding",
    [
        lambda: torch.compiler.set_stance("fail_on_recompile"),
        lambda: torch._dynamo.config.patch(error_on_recompile=True),
    ],
)
def test_the_same_batch_runs_again_where_compiling_is_forbidden(forbidding):
    mask = torch.arange(45) < torch.tensor([[45], [40]])
    batch, table = {"ids": torch.randint(9, (2, 45)), "mask": mask.long()}, torch.randn(9, 5)
    compiled, before = torch.compile(pooled), counter("TritonExpectedLengths")
    on_xla = {name: value.to("xla") for name, value in batch.items()}
    compiled(on_xla, table=table.to("xla"))
    assert counter("TritonExpectedLengths") == before + 1
    with forbidding():
        result = compiled(on_xla, table=table.to("xla"))
    assert_close(result, pooled(batch, table=table))


def test_a_function_with_a_graph_break_runs_exactly():
    def breaking(batch, *, table):
        result = pooled(batch, table=table)
        torch._dynamo.graph_break()
        return result * 2

    assert costs(breaking, [45, 45]) == [(2, 1, 0), (0, 0, 0)]
