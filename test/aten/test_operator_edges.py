"""Inputs on which the sweep of test/aten/sweep found wrong values, failed graphs or crashes."""

import math

import pytest
import torch
import torch_xla
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.usefixtures("clean_graph")

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor(
    [[1, NAN, -INF, -INF], [3, 2, -INF, -INF], [NAN, NAN, INF, NAN], [2, 5, 5, -0.0]]
)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    results = tree_leaves(function(x))
    weights = torch.linspace(1, 2, results[0].numel()).view(results[0].shape).to(x.device)
    return [each.detach() for each in results], torch.autograd.grad(results[0], x, weights)


def both(function, *inputs):
    """The results on XLA, from one graph, and those on the CPU."""
    results = function(*(tensor.to("xla") for tensor in inputs))
    torch_xla.sync()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results), function(*inputs)


def check(function, *inputs, **tolerances):
    torch.testing.assert_close(*both(function, *inputs), equal_nan=True, **tolerances)


def test_max_pooling_of_nans_infinities_and_ties():
    pools = [
        lambda x: F.max_pool2d(x, 2, return_indices=True),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 1, 1, dilation=2, return_indices=True),
        lambda x: F.max_pool3d(x[None].double(), (1, 2, 2)),
        lambda x: F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    ]
    check(lambda x: [with_gradient(pool, x) for pool in pools], SPECIAL[None])
    check(lambda x: F.max_pool2d(x, 2, return_indices=True)[1] - 5 < 0, SPECIAL[None])


def test_pooling_to_nothing():
    pools = [
        lambda x: F.adaptive_max_pool2d(x, (0, 0)),
        lambda x: F.adaptive_avg_pool2d(x, (0, 2)),
        lambda x: F.adaptive_avg_pool3d(x, (1, 0, 2)),
    ]
    check(lambda x: [pool(x) for pool in pools], torch.randn(1, 2, 4, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool1d(x, 3, stride=0),
        lambda x: F.max_pool1d(x, 3, stride=0, return_indices=True),
        lambda x: F.max_pool3d(x[None], (1, 0, 1)),
        lambda x: F.conv_transpose1d(x, x.new_ones(4, 0, 3)),
        lambda x: torch.linalg.slogdet(x[0, 0, 0]),
        lambda x: x[0, 0].tril(),
        lambda x: torch.unbind_copy(x, out=[x[0].clone() for _ in range(3)]),
        lambda x: torch.einsum("ij,kj->ik", x[0, 0, 0], x[0]),
        lambda x: torch.split_with_sizes_copy(x, [1, 2], out=[x.clone(), x.clone()]),
        lambda x: x.scatter(0, x[0].long(), x[0]),
        lambda x: torch.lu_unpack(x[0], x.new_ones(9, 4).int()),
        lambda x: torch.lu_unpack(x, x.new_ones(2, 1).int()),
        lambda x: F.binary_cross_entropy_with_logits(x, x.long()),
        lambda x: x.int().softmax(-1),
        lambda x: x.log_softmax(-1, dtype=torch.uint8),
    ],
)
def test_bad_arguments_raise_at_the_call(function):
    x = torch.rand(2, 4, 4).to("xla")
    pending = x + 1
    with pytest.raises(RuntimeError):
        function(x)
    torch_xla.sync()
    assert torch.equal(pending.cpu(), x.cpu() + 1)


def test_an_index_that_is_one_of_several_results():
    def function(x, table):
        order = x.argsort()
        return (
            x.index_select(0, order),
            x.index_add(0, order, x),
            x.index_copy(0, order, x),
            x.index_fill(0, x.topk(2).indices, 3),
            F.embedding(order, table),
            torch.isin(x[:2], torch.cat([x[1:], table.flatten()]), assume_unique=True),
        )

    check(function, torch.randn(5), torch.randn(5, 4))


def test_indices_that_count_from_the_end():
    def function(x, index):
        return (
            with_gradient(lambda x: x.index_fill(0, index, 3), x),
            x.clone().index_fill_(-1, index, x[0, 0]),
            x.index_fill(1, index[0], 3),
            x[0, 0].index_fill(0, index[:1], 3),
            x.take(index),
            x.put(index, x[0, :3]),
        )

    check(function, torch.randn(5, 4), torch.tensor([-1, 1, -4]))


def test_special_values_pass_through():
    def function(x):
        gradients = [
            with_gradient(f, x) for f in (F.relu, lambda x: F.smooth_l1_loss(x, x.new_ones(4, 4)))
        ]
        clamped = x.clamp(min=0), x.clamp(max=0), x.half().clamp_min(1), x.bfloat16().clamp_max(1)
        resized = F.interpolate(x[None, :2].abs(), scale_factor=1.5, mode="linear")
        grid = torch.tensor([[[[2.0, 0], [0.1, 0.9], [-0.9, -0.9]]]]).to(x.device)
        sampled = F.grid_sample(x[None, None, :, 1:], grid, align_corners=False)
        return gradients, clamped, resized, sampled, x * (x > 2), 1 / x.sign()

    check(function, SPECIAL)


def test_small_and_large_values_keep_their_digits():
    def function(x):
        far = x.new_full((), 1e8)
        lerps = far.lerp(x, 1.0), far.lerp(x, torch.ones_like(x))
        return F.elu(x), F.celu(x, 0.5), F.selu(x), lerps, F.gelu(x - 1e4), 1 / (x.abs() // 7)

    check(function, torch.tensor([-1e-7, -1e-4, -3, 2]), rtol=1e-5, atol=0)


def test_factorizations_at_any_size():
    def function(x, size):
        linalg = torch.linalg
        values = linalg.svdvals(x) / size, linalg.eigh(x).eigenvalues / size
        return values, linalg.inv(x) * size, linalg.slogdet(x).logabsdet

    x = torch.randn(2, 2)
    for size in torch.tensor([1e-22, 1e-8, 1e20]):
        check(function, (x @ x.T + torch.eye(2)) * size, size, rtol=1e-4, atol=1e-5)


def test_double_precision():
    def function(x):
        (left, values, right), (own, vectors) = torch.linalg.svd(x), torch.linalg.eigh(x)
        return left * values @ right, vectors * own @ vectors.T, with_gradient(F.gelu, x)

    check(function, torch.randn(8, 8, dtype=torch.float64), rtol=0, atol=1e-12)


def test_a_float64_with_no_dimensions_widens_nothing():
    def function(x, number):
        sums = x + number, number - x, torch.add(1.5, x), x + number.cpu(), x.abs() ** number
        return [torch.addmm(each, x, x) for each in sums]

    check(function, torch.randn(3, 3), torch.tensor(1.1, dtype=torch.float64))


def test_arguments_that_were_ignored_or_refused():
    def function(x):
        image, mask, out = x[None], x[0, 0] > 0, x.new_empty(0)
        halves = [x.new_empty(4, 4), x.new_empty(4, 4)]
        return (
            torch.baddbmm(x * NAN, x, x, beta=0, alpha=0.3),
            F.avg_pool2d(image, 2, divisor_override=3, out=x.new_empty(1, 2, 2, 2)),
            F.interpolate(image, scale_factor=1.1, mode="bilinear"),
            x[0, 0].masked_scatter(mask, x),
            x[0, 0].scatter_add(0, mask.long()[0], x[1, 1, 1]),
            x.cumprod(0, dtype=torch.int32),
            torch.linalg.inv(x[0, :1, :1], out=out),
            torch.unbind_copy(x, out=halves) or halves,
            torch.linalg.matrix_rank(x, out=x.new_zeros(2).long()),
        )

    check(function, torch.randn(2, 4, 4))


def test_counts_that_outgrow_a_narrow_type():
    table, bag = torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(1, 600, dtype=torch.int64)
    check(lambda *args: F.embedding_bag(*args, mode="sum"), bag, table)

    def loss(scores, target):
        total = torch.ops.aten.nll_loss_forward(scores, target, scores[0], 1, 3)[1]
        return with_gradient(lambda x: F.nll_loss(x, target), scores), total

    check(loss, torch.randn(3, 300), torch.tensor([3, 156, 20], dtype=torch.uint8))


def test_pivots_that_fit_or_are_not_needed():
    def function(factors, pivots):
        unused = torch.lu_unpack(factors, pivots[:0], unpack_pivots=False)
        return torch.lu_unpack(factors, pivots), unused

    check(function, *torch.linalg.lu_factor(torch.randn(2, 3, 4)))


def test_a_window_that_covers_only_padding():
    def pool(x):
        return F.max_pool2d(x, (3, 2), 2, 1, (1, 2), return_indices=True)

    check(lambda x: (with_gradient(pool, x), pool(x.int())), torch.randn(1, 2, 3, 1))


def test_distances_between_nans_and_infinities():
    check(lambda x: [torch.cdist(x, x[None, 1:], p) for p in (0, INF)], SPECIAL)


def test_softmax_of_no_integers():
    check(lambda x: (x.int().softmax(-1), x.log_softmax(0, dtype=torch.uint8)), torch.ones(5, 0))


def test_softmax_from_half_to_float():
    x = torch.randn(3, 5).half()
    result = torch.ops.aten._softmax(x.to("xla"), -1, True)
    torch.testing.assert_close(result.cpu(), x.float().softmax(-1))


def test_operands_of_another_dtype():
    def function(x, counts):
        return (
            x.slice_scatter(counts[:, :2], 1, 0, 4, 2),
            torch.slice_scatter(x, counts[:1], 0, 2, out=torch.empty_like(x)),
            counts.slice_scatter(x[:1].abs(), 0, 2),
            with_gradient(lambda source: x.slice_scatter(source, 0, 1), x[:2].double()),
            torch.ops.aten.native_dropout_backward(counts, x > 0, 1.5),
        )

    check(function, torch.randn(3, 4), torch.randint(100, 256, (3, 4), dtype=torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_loss_of_logits_has_the_dtype_of_its_target(dtype):
    logits, target = torch.randn(3, 4).bfloat16(), torch.rand(3, 4).to(dtype)
    loss = F.binary_cross_entropy_with_logits(logits.to("xla"), target.to("xla"))
    exact = F.binary_cross_entropy_with_logits(logits.double(), target.double())
    torch.testing.assert_close(loss.cpu(), exact.to(dtype), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.std(False),
        lambda x: x.std(1),
        lambda x: torch.cross(x, x.flip(0), 1),
        lambda x: x.diag(),
        lambda x: x[0].diag(1),
        lambda x: F.selu(x * 2, inplace=True),
        lambda x: F.kl_div(x, x.softmax(1), reduction="none"),
    ],
)
def test_operators_that_pytorch_defines_by_others_have_a_gradient_and_no_warning(function):
    torch.testing.assert_close(*both(lambda x: with_gradient(function, x), torch.randn(4, 3)))


def test_results_of_mixed_and_unsigned_dtypes():
    def function(x, counts):
        return (
            torch.einsum("i,j->ij", counts, x),
            torch.einsum("i,j->ij", x.half(), x.double()),
            F.huber_loss(x, x.double().flip(0)),
            counts.all(dim=()) + counts.any(dim=()),
        )

    check(function, torch.randn(4), torch.tensor([3, 0, 200], dtype=torch.uint8))


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_grid_has_no_gradient_on_the_border(padding):
    def function(grid, image):
        return with_gradient(lambda x: F.grid_sample(image, x, "bilinear", padding, True), grid)

    points = torch.tensor([-1, -0.3, 0.6, 1])
    check(function, torch.cartesian_prod(points, points).view(1, 4, 4, 2), torch.randn(1, 2, 4, 6))


def test_ldl_solve_broadcasts_its_factors():
    matrices, right = torch.randn(2, 5, 5).double(), torch.randn(3, 2, 5, 4).double()
    matrices = matrices + matrices.mT
    operands = (*torch.linalg.ldl_factor(matrices), right)
    solution = torch.linalg.ldl_solve(*(each.to("xla") for each in operands))
    torch.testing.assert_close(matrices @ solution.cpu(), right)
