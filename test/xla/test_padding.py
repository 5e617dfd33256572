"""A small graph's HLO, rewritten for padded arrays, against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from torch_xla_triton.xla import graphs, proto, xlac
from torch_xla_triton.xla.arrays import ELEMENT_TYPES
from torch_xla_triton.xla.padding import families, rewriting

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")
CLASSES = 6


def positions(x, dim=1):
    return torch.arange(x.shape[dim], device=x.device)


def overwritten(x, labels):
    x = x.clone()
    x[:, -1] = 7
    x[1:, -3:, 1] = x[:-1, :3, 0] * 2
    return x


def shifted_loss(x, labels):
    labels = labels.masked_fill(labels == 2, -100)
    return F.cross_entropy(x[:, :-1].reshape(-1, CLASSES), labels[:, 1:].flatten())


def token_metrics(x, labels):
    logs, mask = x.log_softmax(-1), labels > 0
    chosen = logs.gather(-1, labels[..., None]).squeeze(-1)
    entropy = -(logs.exp() * logs).sum(-1)
    return (chosen * mask).sum() / mask.sum(), entropy.mean(), (x.argmax(-1) == labels).sum()


def scattered(x, labels):
    flat = x.flatten(0, 1)
    sums = x.new_zeros(CLASSES, CLASSES).index_add(0, labels.flatten(), flat)
    return sums, x.scatter_add(1, labels[..., None].expand_as(x) % 3, x.sin())


# Those of which the name ends in an asterisk run by default.
FUNCTIONS = {
    "shifted loss*": shifted_loss,
    "token metrics*": token_metrics,
    "writes*": overwritten,
    "scatters*": scattered,
    "joins*": lambda x, n: torch.cat([x.flip(1), x[:, 2:], x[:, :1]], 1).cumsum(1),
    "along the length*": lambda x, n: (x.softmax(1), x.argmax(1), x.mT @ x, x.var(1), x.amin(1)),
    "reshapes*": lambda x, n: (x.mT.reshape(-1, 3), x.reshape(2, -1), x.flatten().view(-1, 2)),
    "pads": lambda x, n: (F.pad(x, (0, 0, 2, -1), value=1.5), F.pad(x, (0, 0, x.shape[1], 1))),
    "strides": lambda x, n: (x[:, ::2], x[:, 1::3].sum(), x[:, x.shape[1] // 2 :]),
    "smoothed loss": lambda x, n: F.cross_entropy(x.mT, n, label_smoothing=0.1),
    "regression": lambda x, n: F.mse_loss(x[..., 0], n.float()) + F.l1_loss(x, x.roll(1, 1)),
    "last tokens": lambda x, n: x[positions(x, 0), (n > 0).sum(1) - 1],
    "positions": lambda x, n: (x * positions(x)[:, None]).max(1).values + x[:, -2],
    "rows": lambda x, n: x[:, n[0] % 3 - 1].index_select(1, n[1] % 2),
    "pooling": lambda x, n: F.normalize((x * (n > 1)[..., None]).mean(1) + 1, dim=-1),
    "normalization": lambda x, n: F.layer_norm(x, [CLASSES]).logsumexp(1).std(0),
    "classes in order": lambda x, n: (x.topk(2).values, x.sort(-1).indices),
    "flags": lambda x, n: ((n > 4).any(1), (x > -3).all(), n.amax(), n.cumsum(1), (n + 1).prod(0)),
    "other types": lambda x, n: (x.half().amax(1), n.to(torch.uint8) * 3, x.double().sum(1)),
    "triangles": lambda x, n: (x @ x.mT).tril().sum(-1),
    "repeats": lambda x, n: (x.repeat(1, 2, 1), torch.stack([n, n + 1], -1).flatten(1)),
    "one hot": lambda x, n: F.binary_cross_entropy_with_logits(x, F.one_hot(n, CLASSES).float()),
}


def results_of(function, x, labels):
    results = tree_leaves(function(x.requires_grad_(), labels))
    total = sum(each.sin().sum() for each in results if each.requires_grad)
    gradients = torch.autograd.grad(total, x) if torch.is_tensor(total) else ()
    return [each.detach() for each in (*results, *gradients)]


def poisoned(tensor, shape):
    worst = torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 1e9
    whole = torch.full(shape, worst).to(tensor.dtype)
    whole[tuple(map(slice, tensor.shape))] = tensor
    return xlac.upload(whole, torch.device("xla:0"))


def run_padded(pending):
    """The results, and the module that computed them."""
    module, inputs = graphs.lower("true", pending, [])
    found = rewriting.rewrite(proto.Module.FromString(module), ())
    sources = [inputs[each].cpu() if isinstance(each, int) else each for each in found.sources]
    types = tuple(ELEMENT_TYPES[each.dtype].name for each in sources)
    operands = list(map(poisoned, sources, found.shapes))
    results = xlac.apply_computation(
        xlac.computation_from_proto("test", found.module), types, operands
    )
    xlac.compute(results)
    pairs = zip(results, pending, strict=True)
    trimmed = [each.cpu()[tuple(map(slice, own.shape))].to(own.dtype) for each, own in pairs]
    return trimmed, found.module


@pytest.mark.parametrize(
    ("name", "batches"),
    [
        pytest.param(
            name, batches, marks=[pytest.mark.sweep] * (batches[1] == 5 or "*" not in name)
        )
        for name in FUNCTIONS
        for batches in [(4, 4, 4, 4), (3, 5, 4, 7)]
    ],
)
def test_one_module_gives_the_results_at_each_size(name, batches, monkeypatch):
    monkeypatch.setattr(families, "_families", {})
    torch.manual_seed(0)
    modules = []
    for batch, length in zip(batches, (13, 11, 9, 15), strict=True):
        x, labels = torch.randn(batch, length, CLASSES), torch.randint(CLASSES, (batch, length))
        pending = results_of(FUNCTIONS[name], x.to("xla"), labels.to("xla"))
        try:
            found, module = run_padded(pending)
        except families.Unpaddable:
            assert not modules
            continue
        expected = results_of(FUNCTIONS[name], x, labels)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        modules.append(module)
    assert len(modules) >= 2 and modules[-1] == modules[-2]


@pytest.mark.parametrize("function", [lambda x: x.sort(0).values, lambda x: F.avg_pool1d(x.t(), 2)])
def test_an_instruction_with_no_rule_is_refused(function):
    for length in (5, 7, 9):
        with pytest.raises(families.Unpaddable):
            run_padded([function(torch.randn(length, 3).to("xla"))])
