"""The translation of `flex_attention`'s mods and of their gradients into Triton."""

import pytest
import torch
from flex_reference import causal, check
from torch.nn import functional as F
from torch.nn.attention.flex_attention import and_masks, flex_attention, or_masks

from torch_xla_triton.ops.attention.flex import mods, printing

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler", "full_precision"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


def integers(s, b, h, q, k):
    d = k - q
    n = d // 3 + d % 5 + d // -4 + d % -3 + torch.div(d, 7, rounding_mode="trunc") + d.fmod(4)
    n = n + (q >> 1) - (k << 1) % 7 + (q & k) - (q | 3) + (q ^ k) % 3 + ~k % 4 + d.sign() + 2**h
    n = (
        n
        + d.abs().clamp(2, 9)
        + torch.minimum(q, k)
        - d**2 % 11
        + (5 - b)
        + torch.add(q, k, alpha=2)
    )
    return s + n % 13 / 4


def booleans(s, b, h, q, k):
    near = torch.logical_or(q - k < 3, torch.logical_not(k % 3)) ^ (h == 1)
    near &= (q != 2 * k) + (k > 30) * (q < 2**40)
    return torch.where(near, s, -s).masked_fill(q + k == 41, -torch.inf) + near.float()


def roundings(s, b, h, q, k):
    x = (k - q) / 4
    n = x.floor() + x.ceil() - x.round() + x.trunc() + x // 1.5 + x % -1.25 + x.fmod(2)
    return s + n / 16 + x.int() % 3 + (q * 37 + 0.5).bfloat16() % 3 + x.isnan()


def smooth_functions(s, b, h, q, k):
    positive = s * s + 1
    logs = positive.log() + positive.log2() - positive.log1p() + positive.sqrt() + positive.rsqrt()
    powers = (-positive).exp() + torch.exp2(-positive) + positive**-1.5 + 2 / positive + 1.5**s
    return logs + powers + s.sin() * s.cos() + s.erf() + s.atan() + s.sigmoid() + s.tanh()


def activations(s, b, h, q, k):
    bent = F.relu(s) + F.leaky_relu(s) - s.abs() + s.clamp(-0.5, 0.7) + torch.maximum(s, -2 * s)
    return bent + F.gelu(s) - F.silu(s) + F.softplus(s) + F.logsigmoid(s) + s.detach() / 2


def in_place(s, b, h, q, k):
    doubled = s * 2
    doubled += q / 40
    doubled.clamp_(max=2)
    return doubled.double() * torch.tensor(0.7, device=s.device) + torch.zeros_like(s)


def computed_slopes(s, b, h, q, k):
    slopes = torch.exp2(-torch.arange(1, 3, device=s.device))
    return s + slopes[h] * (k - q)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "score_mod",
    [integers, booleans, roundings, smooth_functions, activations, in_place, computed_slopes],
)
def test_operators(score_mod):
    check(lambda: (score_mod, None), dtype=torch.float32)


@pytest.mark.sweep
def test_a_score_that_ignores_the_product():
    check(lambda: (lambda s, b, h, q, k: (k - q) / 9, None))


@pytest.mark.sweep
def test_a_derivative_that_is_not_a_number_where_the_mask_hides_it():
    def mods():
        def score_mod(s, b, h, q, k):
            is_reference = s.ndim > 0
            return s * (q - k + 1).clamp(min=1 if is_reference else -99).rsqrt()

        return score_mod, causal

    check(mods)


@pytest.mark.sweep
@pytest.mark.parametrize("attend", [flex_attention, torch.compile(flex_attention, fullgraph=True)])
def test_gradients_of_captured_tensors(attend):
    def mods(scalar, by_head, by_query, by_key, table, buckets, bucket_of):
        def score_mod(s, b, h, q, k):
            # The reference gives whole tensors, which cannot be indexed one after another.
            own = by_query[b, q] if s.ndim else by_query[b][q]
            s = s * scalar + by_head[h] * (q - k) / 40 + own * s + by_key[-1][k]
            return s + table.mT[b, h, q, k] + buckets[bucket_of[q - k], h] * by_key[0][q]

        return score_mod, causal

    shapes = (), (2,), (2, 40), (3, 40), (2, 2, 40, 40), (5, 2)
    learned = [torch.randn(shape, requires_grad=True) for shape in shapes]
    check(mods, *learned, torch.randint(5, (40,)), dtype=torch.float32, attend=attend)


@pytest.mark.sweep
def test_captured_tensors_of_each_type():
    def mods(half, double, small, shown):
        return (
            lambda s, b, h, q, k: s + half[q, k] + double[q, k] + small[k] / 100,
            or_masks(and_masks(causal, lambda b, h, q, k: shown[q, k]), lambda b, h, q, k: k < 2),
        )

    half, double = (
        torch.randn(40, 40, dtype=t, requires_grad=True) for t in (torch.half, torch.double)
    )
    check(
        mods, half, double, torch.randint(256, (40,), dtype=torch.uint8), torch.rand(40, 40) < 0.5
    )


@pytest.mark.parametrize(
    "step",
    [
        mods.Step("print(1)", "float32", (0,)),
        mods.Step("neg", "float32; print(1)", (0,)),
        mods.Step("constant", "float32", (), "print(1)"),
        mods.Step("load", "float32", (1,), "print(1)"),
    ],
)
def test_no_text_of_a_saved_step_becomes_source(step):
    with pytest.raises(ValueError):
        printing.functions_of(mods.Mods((*mods.INPUTS, step), 6, None, mods.UPSTREAM, ()))
