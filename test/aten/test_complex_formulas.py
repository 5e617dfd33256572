"""The formulas for complex numbers, against the CPU's results."""

import pytest
import torch
from against_cpu import check, random, trips
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")

DTYPES = [torch.complex64, torch.complex128]
FUNCTIONS = [
    "abs",
    "angle",
    "sgn",
    "exp",
    "expm1",
    "exp2",
    "log",
    "log1p",
    "log2",
    "log10",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "sigmoid",
    "conj_physical",
    "square",
]


def arithmetic(a, b):
    powers = [a**exponent for exponent in (0, 1, 3, -2, -0.5, 1.5, 1j, b)]
    with_numbers = (a + 2j) / (1 - 3j), 2j - a.real * 1j, 2**b, torch.sub(a, b.imag, alpha=3)
    products = a @ b.mH, torch.vdot(a[0], b[0]), a @ b[0], torch.addmm(b[:, 0], a, b.mT, beta=2j)
    return powers, with_numbers, products, a / b, a.addcmul(a, b, value=1j), a == b, a != 0


def moves(a, b):
    index = torch.tensor([2, 0, 2], device=a.device)
    written = a.clone()
    written[index[:2], 1:] = b[:2, 1:]
    written[1] = 2 - 1j
    masked = a.masked_fill(b.real > 0, 1j), torch.where(b.real > 0, a, 2), a.tril()
    padded = F.pad(a, (1, 2), value=3), F.pad(a, (2, 1), "reflect"), torch.cat([a, b.real])
    reduced = a.mean(0), a.cumsum(1), a.prod(), a.norm(), a.std(1), a[index].sum()
    return written, masked, padded, reduced, a.roll(1, 1), torch.full_like(a, 1 + 2j)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", [arithmetic, moves])
def test_values_and_gradients(function, dtype):
    check(function, *(random(3, 4, dtype=dtype, seed=seed).requires_grad_() for seed in (0, 1)))


@pytest.mark.sweep
def test_complex_constants_of_a_compiled_function(fresh_compiler):
    inputs = (random(3, 4, dtype=torch.complex64, seed=seed).requires_grad_() for seed in (0, 1))
    check(arithmetic, *inputs, on_xla=torch.compile(arithmetic, fullgraph=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_functions_near_zero_far_out_and_on_their_cuts(dtype):
    sizes = torch.tensor([0, 1e-25, 1e-6, 0.3, 2, 30, 1e25], dtype=dtype.to_real())
    z = torch.complex(*torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T)
    on_xla, before = z.to("xla"), trips()
    ours = torch.stack([getattr(torch, name)(on_xla).to(dtype) for name in FUNCTIONS])
    assert trips() == before
    for name, our in zip(FUNCTIONS, ours.cpu(), strict=True):
        their = getattr(torch, name)(z).to(dtype)
        are_right = torch.isclose(our, their, 100 * torch.finfo(dtype).eps, 1e-35)
        assert z[their.isfinite() & ~are_right].tolist() == [], name
