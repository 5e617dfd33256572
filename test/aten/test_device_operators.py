"""Operators that torch_xla would run on the CPU, at their edges. The sweep has the plain calls."""

import math

import pytest
import torch
import torch_xla
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch_xla.debug import metrics

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")


def assert_as_on_cpu(function, *args, tolerance=1e-4):
    """Compares the results, and the gradients of the arguments that are floats."""
    outcomes, before = [], metrics.counter_value("TritonCpuTrips")
    for device in "cpu", "xla":
        given = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in args]
        results = tree_leaves(function(*given))
        if ends := [result for result in results if result.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(end.shape, generator=generator).to(end) for end in ends]
            inputs = [x for x in given if x.requires_grad]
            results += torch.autograd.grad(ends, inputs, seeds, materialize_grads=True)
        outcomes.append([result.detach() for result in results])
    assert metrics.counter_value("TritonCpuTrips") == before
    torch_xla.sync()
    torch.testing.assert_close(
        *outcomes[::-1], check_device=False, equal_nan=True, rtol=tolerance, atol=tolerance
    )


def with_ties(*shape):
    return torch.randint(-3, 4, shape).float()


def spoiled(x):
    """With NaNs and infinities in its first rows."""
    x[0, 1], x[1, :2], x[2, 2], x[3] = math.nan, -math.inf, math.inf, math.nan
    return x


@pytest.mark.parametrize("how", ["mean", "amax", pytest.param("prod", marks=pytest.mark.sweep)])
def test_scatters_that_reduce(how):
    def function(x, source, index):
        return [
            x.scatter_reduce(0, index, source, how, include_self=False),
            x.index_reduce(0, index[:, 0], source, how),
            x.long().scatter_reduce(0, index, source.long(), how, include_self=False),
        ]

    assert_as_on_cpu(function, with_ties(6, 3), with_ties(9, 3), torch.randint(5, (9, 3)))


def test_scatters_of_nans_and_many_16_bit_floats():
    def function(source, index):
        zeros, source = source.new_zeros(5, 3).detach(), source.detach()
        many = source.new_ones(3000, dtype=torch.bfloat16)
        return [
            zeros.scatter_reduce(0, index, source, "amin", include_self=False),
            zeros.scatter(0, index, 3, reduce="multiply"),
            many[:2].scatter_reduce(0, many.long(), many * 3, "mean", include_self=False) > 0,
        ]

    assert_as_on_cpu(function, spoiled(with_ties(9, 3)), torch.randint(4, (9, 3)))


@pytest.mark.parametrize("how", ["mean", "max", pytest.param("prod", marks=pytest.mark.sweep)])
def test_segments(how):
    def function(x, lengths):
        offsets = F.pad(lengths[:2].cumsum(0), (1, 0)) + 1
        return [
            torch.segment_reduce(x, how, lengths=lengths),
            torch.segment_reduce(x, how, offsets=offsets, initial=2),
        ]

    x = with_ties(9, 6)
    x[1, 0] = math.nan
    assert_as_on_cpu(function, x, torch.tensor([3, 0, 5, 1]))


def test_compacting():
    def function(x, source, mask, value):
        return [
            x.masked_scatter(mask[:, None], source),
            x.index_fill(0, mask.long(), value),
            mask.expand(2, 5).nonzero_static(size=8),
            mask.nonzero_static(size=2),
            x.repeat_interleave(mask.long() * 2, 0, output_size=6),
        ]

    mask = torch.tensor([True, False, True, True, False])
    assert_as_on_cpu(function, torch.randn(5, 3), torch.randn(4, 5), mask, torch.randn(()))


def test_writing_the_same_values_wherever_a_mask_is_true():
    def function(x):
        x, row = x * 1, x[0, 0].detach()
        x[x > 1] = -math.inf
        x[:, x[0, :, 0] < 0] = row[None]
        x[x[:, 0, 0] > 99] = 7
        whole = x.detach().clamp(-9, 9).long()
        return x, whole.index_put((whole < 0,), whole[0, 0, :1], accumulate=True), 5 % row

    assert_as_on_cpu(function, torch.randn(3, 6, 4))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    def function(table, indices, offsets, weights):
        options = {"per_sample_weights": weights} if mode == "sum" else {}
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2, **options)

    indices, offsets = torch.tensor([0, 1, 1, 2, 4, 2, 3, 0]), torch.tensor([0, 3, 3, 4, 8])
    assert_as_on_cpu(function, with_ties(5, 7), indices, offsets, torch.randn(8))


def test_searches():
    def function(rows, values):
        ordered, order = rows.detach().sort(stable=True)
        return [
            torch.searchsorted(ordered, values.detach()),
            torch.searchsorted(rows.detach(), values.detach(), sorter=order, side="right"),
            torch.bucketize(values.detach(), ordered[5].long(), out_int32=True),
            torch.searchsorted(ordered[5].long(), 0.5),
            torch.searchsorted(ordered[0, :0], values.detach()),
            torch.isin(values.detach(), rows.detach()[2:4]),
        ]

    assert_as_on_cpu(function, spoiled(with_ties(6, 13)), spoiled(with_ties(6, 4)))


@pytest.mark.sweep
def test_a_large_search_takes_little_memory():
    """Comparing every pair would take a terabyte."""
    assert_as_on_cpu(torch.searchsorted, torch.arange(1 << 20) * 3, torch.randperm(1 << 20))


def test_order_statistics():
    def function(x):
        whole = x[4:].detach().long()
        return [
            *(x.median(1), x[:3].nanmedian(1, keepdim=True), x.nanmedian(), whole.median(0)),
            *(
                x.detach().median(),
                x[:0].detach().median(),
                x.detach().nanmedian(1).values,
                whole.mode(1).values,
            ),
        ]

    assert_as_on_cpu(function, spoiled(with_ties(7, 6)))


def test_scans():
    def function(x):
        masks = (x.detach() > -3).cumprod(1), (x[4:].detach() > 0).cummin(1)
        return x.detach().logcumsumexp(1), (x[4:] * 100).logcumsumexp(0), x.cummin(1), masks

    assert_as_on_cpu(function, spoiled(with_ties(9, 7)), tolerance=1e-3)


@pytest.mark.parametrize("is_flat", [False, True])
def test_ctc_loss(is_flat):
    """The third target is empty, and the fourth does not fit its input."""
    lengths, counts = [12, 7, 5, 3, 0], [5, 3, 0, 3, 0]
    rows = torch.tensor([[1, 1, 2, 3, 3], [2, 1, 2, -9, -9], [-9] * 5, [3, 3, 1, -9, -9], [-9] * 5])

    def function(logits, targets, *sizes):
        sizes = sizes or (lengths, counts)
        return F.ctc_loss(logits.log_softmax(2), targets, *sizes, 0, "none", is_flat)

    given = (rows[rows > 0], torch.tensor(lengths), torch.tensor(counts)) if is_flat else (rows,)
    assert_as_on_cpu(function, torch.randn(12, 5, 4), *given)


def test_joined_targets_of_new_lengths_compile_nothing():
    logits, compiled = torch.randn(9, 2, 4).to("xla").requires_grad_(), []
    for counts in [2, 3], [1, 2], [4, 4]:
        targets = torch.randint(1, 4, (sum(counts),)).to("xla")
        logits.grad = None
        F.ctc_loss(logits.log_softmax(2), targets, [9, 8], counts).backward()
        torch_xla.sync()
        compiled.append(metrics.counter_value("UncachedCompile"))
    assert compiled[0] == compiled[2]


def test_losses_with_margins():
    def function(x, target, labels):
        weight = torch.arange(5.0, device=x.device)
        return [
            F.multi_margin_loss(x, target, p=2, weight=weight, reduction="none"),
            F.multi_margin_loss(x, target),
            F.multilabel_margin_loss(x, labels),
            F.huber_loss(x, x.flip(0), delta=2),
        ]

    labels = torch.tensor([[3, 3, -1, 1, 0], [-1, 0, 0, 0, 0], [0, 1, 2, 3, 4], [4, 2, 0, -1, 1]])
    assert_as_on_cpu(function, with_ties(4, 5), torch.randint(5, (4,)), labels)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing_keeps_a_nan_local(mode):
    def function(x):
        return [
            F.interpolate(x, (5, 19), mode=mode, antialias=True),
            F.interpolate(x, scale_factor=0.37, mode=mode, antialias=True),
        ]

    image = torch.randn(1, 2, 23, 14)
    image[0, 0, -1, -1] = math.nan
    assert_as_on_cpu(function, image)


def test_pooling():
    def function(x, samples):
        samples = samples / 100
        return [
            F.adaptive_avg_pool3d(x, (3, 4, 9)),
            F.fractional_max_pool3d(x, 2, (2, 5, 3), None, True, samples),
            F.fractional_max_pool2d(x[:, :, 0], (3, 2), (4, 1), None, True, samples[..., :2]),
        ]

    assert_as_on_cpu(function, with_ties(1, 2, 5, 9, 7), torch.randint(100, (1, 2, 3)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("mode", "padding"), [("bilinear", "zeros"), ("bilinear", "reflection"), ("nearest", "border")]
)
def test_sampling_a_volume(mode, padding):
    volume = torch.randn(2, 2, 3, 4, 5)
    assert_as_on_cpu(
        lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners=padding == "zeros"),
        volume,
        torch.randn(2, 3, 2, 4, 3) * 1.5,
    )


def ctc(x, targets, lengths, counts):
    return F.ctc_loss(x[:, None].log_softmax(2), targets, lengths, counts)


BAD = {
    "step by -1": lambda x, i: F.embedding_bag(i(0, 1, 2), x, i(0, 2, 1)),
    "has to be 0": lambda x, i: F.embedding_bag(i(0, 1, 2), x, i(1, 2)),
    "add up to 5": lambda x, i: torch.segment_reduce(x, "sum", lengths=i(2, 3)),
    "target 3 is out": lambda x, i: F.multilabel_margin_loss(x[0], i(0, 3, -1)),
    "input length 5": lambda x, i: ctc(x, i(1, 2)[None], i(5), i(2)),
    "target length 3": lambda x, i: ctc(x, i(1, 2)[None], i(4), i(3)),
    "add up to 1": lambda x, i: ctc(x, i(1, 2), i(4), i(1)),
    "target 7 is out": lambda x, i: ctc(x, i(1, 7)[None], [4], [2]),
}


@pytest.mark.parametrize("message", BAD)
def test_what_the_cpu_checked_still_raises(message):
    with pytest.raises(RuntimeError, match=message):
        BAD[message](torch.randn(4, 3).to("xla"), lambda *n: torch.tensor(n).to("xla")).cpu()
