"""A graph never runs another's program, however alike they are."""

import itertools

import pytest
import torch
import torch_xla
from support import assert_close, compilations

from torch_xla_triton.xla import graphs, xlac

pytestmark = pytest.mark.usefixtures("clean_graph")

ALIKE = [
    lambda a, b, c: (a - b) * a + c,
    lambda a, b, c: (a - b) * b + c,
    lambda a, b, c: (a - b) * c + a,
    lambda a, b, c: (a - b) * c + b,
    lambda a, b, c: (a - a) * b + c,
]


@pytest.mark.parametrize("finish", [torch_xla.sync, lambda: None], ids=["synced", "read"])
def test_graphs_that_differ_in_which_input_is_read(finish):
    inputs = torch.randn(3, 7).unbind()
    on_xla = [tensor.to("xla") for tensor in inputs]
    for function in ALIKE:
        result = function(*on_xla)
        finish()
        assert_close(result, function(*inputs))


def test_the_same_graph_on_other_tensors_compiles_once():
    ALIKE[0](*(torch.randn(9).to("xla") for _ in "abc")).cpu()
    before = compilations()
    ALIKE[0](*(torch.randn(9).to("xla") for _ in "abc")).cpu()
    assert compilations() == before


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda x: x.exponential_(4), 0.25),
        (lambda x: x.bernoulli_(torch.tensor([0.25]).to("xla")), 0.25),
        (lambda x: x.uniform_(1, 2), 1.5),
        (lambda x: x.normal_(2, 0.5), 2),
    ],
    ids=["exponential", "bernoulli", "uniform", "normal"],
)
def test_draws_that_differ_in_their_size(draw, mean):
    for size in 4000, 9000:
        total = draw(torch.empty(size, device="xla")).sum()
        assert total.item() / size == pytest.approx(mean, rel=0.15)


def test_loss_scales_that_grow_by_different_factors():
    def history(device, factor):
        scale, steps = torch.tensor(8.0).to(device), torch.tensor(0).int().to(device)
        for overflows in 0.0, 0.0, 0.0, 1.0, 0.0, 0.0:
            found = torch.tensor([overflows]).to(device)
            torch._amp_update_scale_(scale, steps, found, factor, 0.25, 2)
            torch_xla.sync()
            yield scale.item(), steps.item()

    for factor in 2.0, 3.0, 1e38:
        assert list(history("xla", factor)) == list(history("cpu", factor))


def test_operators_whose_nodes_left_an_argument_out():
    x = torch.tensor([-1.0, -2.0])
    for alpha in 2.0, 0.5:
        assert_close(torch.celu(x.to("xla"), alpha), torch.celu(x, alpha))
    square, order = torch.randn(3, 3), torch.tensor([2, 0, 1])
    for write, dim in itertools.product((torch.index_add, torch.index_copy), (0, 1)):
        found = write(square.to("xla"), dim, order.to("xla"), square.to("xla"))
        assert_close(found, write(square, dim, order, square))
    whole = torch.tensor([2**24 + 1, 3])
    for dtype in torch.float32, torch.float64:
        parts = torch.empty(0, dtype=dtype), whole
        assert torch.equal(torch.cat([part.to("xla") for part in parts]).cpu(), torch.cat(parts))


@pytest.mark.parametrize(
    ("binding", "arguments", "changes"),
    [
        (
            "_xla_custom_call",
            ["target", [[2]], [torch.float32], False, "", 1, {}],
            {1: [[3]], 2: [torch.int32], 3: True, 4: "other", 5: 2, 6: {"name": "value"}},
        ),
        ("_xla_quantize_tensor", [[0.5, 2], [0, 0], -128, 127, "torch.int8", 0], {5: 1}),
        ("_xla_all_gather", [0, 1, [], False, 1, True], {4: 2, 5: False}),
    ],
)
def test_each_argument_of_torch_xlas_own_nodes_is_in_the_hash(binding, arguments, changes):
    def hash_with(change):
        given = [change.get(position, each) for position, each in enumerate(arguments)]
        result = getattr(xlac.BINDINGS, binding)([x] if "call" in binding else x, *given)
        xlac.BINDINGS._set_all_reduce_token("xla:0", None)
        return graphs.hash_of(result if "call" in binding else [result])

    x = torch.randn(2, 2).to("xla")
    hashes = [hash_with({}), *(hash_with({position: new}) for position, new in changes.items())]
    assert len(set(hashes)) == len(hashes)
    assert hash_with({}) == hashes[0]
