"""Mixed dtypes, large integers and special values, against the CPU's results."""

import math
import operator

import pytest
import torch
import torch_xla
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.usefixtures("clean_graph")

NAN, INF = math.nan, math.inf
VALUES = {
    torch.bool: [1, 1, 1, 1, 1],
    torch.uint8: [1, 3, 5, 200, 255],
    torch.int8: [-127, -3, 1, 5, 127],
    torch.int16: [-32767, -3, 1, 300, 32767],
    torch.int64: [-(2**40) - 3, -3, 1, 2**24 + 1, 2**60 + 1],
    torch.bfloat16: [-3.5, 0.1, 1, 300, 256],
    torch.float32: [-3.5, 0.1, 1, 300.3, 2**24],
}
TENSORS = [torch.tensor(values, dtype=dtype) for dtype, values in VALUES.items()]
INTEGERS = TENSORS[1:5]
SPECIAL = torch.tensor(
    [[1, NAN, 3, NAN], [INF, 2, -INF, 0], [-INF] * 4, [INF] * 4, [2, 2, -1, -1], [-INF, 1, 0, 1]]
)


def check(function, cases):
    """Each case is a tuple of arguments. All make one graph."""
    expected = [function(*case) for case in cases]
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to("xla"), cases)
    results = [function(*case) for case in moved]
    torch_xla.sync()
    results = tree_map_only(torch.Tensor, torch.Tensor.cpu, results)
    torch.testing.assert_close(results, expected, equal_nan=True)


def truncated(left, right):
    return torch.div(left, right, rounding_mode="trunc")


@pytest.mark.parametrize(
    "function",
    [torch.eq, torch.ne, torch.lt, torch.ge, torch.div, torch.fmod, torch.remainder],
    ids=lambda function: function.__name__,
)
def test_with_a_number(function):
    check(function, [(tensor, number) for tensor in TENSORS for number in (-2, 257, 0.1, 2.5)])


def test_samples_are_scaled_by_a_number_that_their_dtype_cannot_hold():
    check(torch.div, [(TENSORS[1], 256), (TENSORS[3], 32768), (TENSORS[5].half(), 1e5)])


@pytest.mark.parametrize(
    "function",
    [torch.add, torch.gt, torch.maximum, torch.clamp_min, torch.remainder, torch.atan2],
    ids=lambda function: function.__name__,
)
def test_with_a_tensor_of_another_dtype(function):
    others = [TENSORS[2].roll(1), TENSORS[5].roll(1), TENSORS[3][3]]
    check(function, [(tensor, other) for tensor in TENSORS for other in others])


def test_where_and_bitwise_operators_promote():
    check(lambda x, y: torch.where(x > 2, x, y), [(x, TENSORS[2]) for x in TENSORS])
    check(operator.xor, [(x, y) for x in TENSORS[:5] for y in (TENSORS[2], 3)])


def test_a_limit_is_promoted_but_never_wrapped():
    check(lambda x: x.clamp(max=2.5), [(tensor,) for tensor in INTEGERS])
    with pytest.raises(RuntimeError, match="without overflow"):
        TENSORS[2].to("xla").clamp(max=300).cpu()


@pytest.mark.parametrize("function", [operator.floordiv, truncated])
def test_integers_are_divided_exactly(function):
    divisors = [3, 7, TENSORS[2].roll(1)]
    check(function, [(tensor, divisor) for tensor in INTEGERS for divisor in divisors])


@pytest.mark.parametrize("function", [operator.floordiv, operator.mod])
def test_floats_are_divided_as_in_python(function):
    dividends = torch.tensor([1, -1, 7.5, -7.5, 6, INF])
    check(function, [(dividends, 0.1), (dividends[:, None], torch.tensor([2, -2, 0, INF, -INF]))])


@pytest.mark.parametrize("function", [operator.rshift, operator.lshift])
def test_shifts(function):
    counts = torch.tensor([0, 1, 2, 3, 7], dtype=torch.uint8)
    check(function, [(tensor, count) for tensor in INTEGERS for count in (3, counts)])


def test_sums_of_narrow_integers_are_wide():
    def sums(x):
        return x.cumsum(0), x[:3].cumprod(0), x.diag().trace(), x.cumsum(0, dtype=torch.int32)

    check(sums, [(tensor,) for tensor in INTEGERS[:3]])


def test_functions_of_bools():
    check(lambda x: (x.sin(), x.asin(), 2 / x, x.isnan()), [(torch.tensor([True, False]),)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extremes_of_special_values(dtype):
    def extremes(x):
        along = x.amax(1), x.amin(-1, True), *x.max(1), *x.min(1, True), x.argmax(1), *x.cummax(1)
        return *along, x[2].max(), x[3].min(), x.max(), torch.maximum(x[0], x[1]), x.clamp(0, 1)

    check(extremes, [(SPECIAL.to(dtype),)])


def test_a_nan_is_more_extreme_than_an_earlier_infinity():
    def positions(x):
        return x.argmax(), x.argmin(), x.argmax(1), x.argmin(-1, True), *x.max(1), *x.min(0)

    check(positions, [(torch.tensor([[INF, -INF, NAN], [NAN, NAN, 1], [2, INF, -3]]),)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_functions_of_special_values(dtype):
    def functions(x):
        kinks = F.logsigmoid(x), F.softshrink(x), F.threshold(x, 0.5, 7)
        return *kinks, x.logsumexp(1), x.logsumexp((0, 1), True), x**0.5, x**-0.5

    check(functions, [(SPECIAL.to(dtype),)])


def test_the_gradient_of_logsigmoid():
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.logsigmoid(x).sum(), x)

    check(gradient, [(torch.cat([torch.randn(8) * 5, torch.tensor([-INF, INF, 0])]),)])


def test_sorting_ignores_the_signs_of_nans_and_zeros():
    def orders(x):
        stable = *x.sort(stable=True), x.argsort(stable=True, descending=True)
        return *stable, x.sort()[0], x.topk(3)[0], x.kthvalue(2)[0]

    check(orders, [(torch.tensor([NAN, -NAN, 0.0, -0.0, 0.0, INF, -INF, -1, 2]),)])


def test_integer_powers_with_large_exponents():
    bases, exponents = torch.tensor([0, 1, -1, 2, 31]), torch.tensor([-3, -2, 0, 5, 64, 1001])
    cases = [(bases[:, None], exponents), (bases.int(), 70), (bases, 3), (3, exponents[2:])]
    check(operator.pow, [*cases, (bases.byte(), exponents[1:].byte())])


def test_floats_wrap_around_in_uint8():
    def casts(x):
        return x.byte(), torch.empty_like(x, dtype=torch.uint8).copy_(x)

    check(casts, [(torch.tensor([-1.5, 0.9, 255.9, 256, 300.2, -100]),)])


def test_a_cpu_tensor_with_no_dimensions_can_be_the_weight_of_lerp():
    check(lambda x, y: x.lerp(y, torch.tensor(0.3)), [(torch.randn(5), torch.randn(5))])


def test_a_number_can_be_copied():
    check(lambda x, number: x.clone().copy_(number), [(x, n) for x in TENSORS for n in (2.5, 3)])


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (2, 3)])
def test_a_copy_from_the_cpu_broadcasts(shape):
    source = torch.randn(shape, dtype=torch.float64)

    def copies(x):
        part = x + 1
        part[1:].copy_(source)
        return part, (x[0] + 1).copy_(source), x.copy_(source)

    check(lambda x: copies(x.clone()), [(torch.randn(3, 2, 3),)])


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (2, 3)])
def test_a_copy_to_the_cpu_broadcasts(shape):
    def copies(source):
        part = torch.ones(3, 2, 3)
        part[1:].copy_(source + 1)
        return part, torch.ones(2, 3, dtype=torch.float64).copy_(source)

    check(copies, [(torch.randn(shape),)])


def test_a_tensor_with_no_dimensions_has_a_dimension_zero():
    def along(x, index):
        x = x.detach().requires_grad_()
        reduced = x.sum(0), x.mean(-1, True), x.prod(0), x.logsumexp(0), x.var(0, correction=0)
        ordered = *x.max(0), *x.sort(), *x.topk(1), x.argmin(0), x.flip(0), x.softmax(0)
        indexed = x.gather(0, index), x.index_select(0, index), x.index_add(0, index, x)
        results = *reduced, *ordered, *indexed, x.count_nonzero(0), x.any(0)
        return results, torch.autograd.grad(sum(results).sum(), x)

    check(along, [(torch.randn(()), torch.tensor(0)), (torch.randn(()), torch.tensor([0]))])


def test_the_maximum_of_a_bag_can_be_negative():
    def bags(indices, weight):
        return F.embedding_bag(indices, weight, mode="max")

    check(bags, [(torch.randint(6, (3, 2)), -torch.rand(6, 4))])


def test_chunks_are_padded_and_joined():
    tensors = [torch.randn(3, 3, 2), torch.randn(1, 4), torch.randn(2, 5)]
    check(lambda tensors: torch._chunk_cat(tensors, 0, 2), [(tensors,)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
def test_linspace_is_computed_in_its_dtype(dtype):
    check(lambda x: torch.linspace(0.1, 2**30, 5, dtype=dtype, device=x.device), [TENSORS[:1]])


def test_shapes_that_are_empty_or_broadcast():
    x = torch.randn(3, 4)
    check(lambda x: [x[:0].roll(1, 0), x[:0].roll(2), x.repeat(2, 0, 1)], [(x,)])
    check(lambda x: [x[0].clamp_min(x), x[:, :1].clamp_max(x)], [(x,)])


def test_only_a_float_is_minus_infinity():
    check(torch.isneginf, [(SPECIAL,), (SPECIAL > 1,), (TENSORS[2],)])


def test_inv_ex_has_a_status_for_each_matrix():
    matrices = torch.stack([torch.randn(3, 3) + 3 * torch.eye(3), torch.zeros(3, 3)])
    check(lambda x: torch.linalg.inv_ex(x).info != 0, [(matrices,)])


@pytest.mark.parametrize("function", [torch.cumsum, torch.cumprod])
def test_accumulating_along_an_empty_dimension(function):
    tensors = torch.empty(0), torch.empty(3, 0, dtype=torch.int32), torch.empty(0, 3)
    check(lambda x: function(x, -1), [(tensor,) for tensor in tensors])


def test_a_division_may_name_no_rounding_mode():
    left, right = torch.randn(2, 5)
    quotient = torch.div(left.to("xla"), right.to("xla"), rounding_mode=None)
    torch.testing.assert_close(quotient.cpu(), left / right)
