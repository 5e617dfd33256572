"""Factorizations and what follows from them, against the CPU's results."""

import pytest
import torch
from against_cpu import check, random
from torch import linalg

import torch_xla_triton
from torch_xla_triton.aten.linalg import matrices

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")

sweep = pytest.mark.sweep
DTYPES = [
    torch.float32,
    *(pytest.param(each, marks=sweep) for each in (torch.float64, torch.cfloat, torch.cdouble)),
]


def positive(x):
    return x @ x.mH + torch.eye(x.shape[-2], device=x.device)


def from_lu(a, b):
    factors, pivots = linalg.lu_factor_ex(a)[:2]
    solved = linalg.lu_solve(factors, pivots, b.mT, left=False, adjoint=True)
    return linalg.solve_ex(a.mT, b)[0], linalg.slogdet(a), pivots, solved


def from_cholesky(a, b):
    factor = linalg.cholesky_ex(positive(a), upper=True).L
    return factor, torch.cholesky_solve(b, factor, upper=True)


def from_svd(a, b):
    left, values, right = linalg.svd(b, full_matrices=False)
    nearest = left @ right
    # For complex numbers, the gradient of the vectors reads a value, as it does on CUDA.
    return values, a @ (nearest.detach() if a.is_complex() else nearest)


def from_eigh(a, b):
    values, vectors = linalg.eigh(a + a.mH)
    return values, (vectors * values[..., None, :].sin()) @ vectors.mH @ b


FUNCTIONS = {
    "lu": from_lu,
    "cholesky": from_cholesky,
    "qr": lambda a, b: linalg.qr(a @ b),
    "svd": from_svd,
    "eigh": from_eigh,
    "exponential": lambda a, b: linalg.matrix_exp(a * 3) @ b,
}
MORE = {
    "determinants": lambda a, b: (linalg.det(a), linalg.det(a.mT), torch.logdet(positive(b))),
    "inverses": lambda a, b: (a.inverse() @ b, torch.cholesky_inverse(positive(a).cholesky())),
    "oblong lu": lambda a, b: (linalg.lu(a @ b), linalg.lu(b.mT)),
    "least squares": lambda a, b: (linalg.lstsq(b, a).solution, linalg.pinv(b.mT)),
    "reflections": lambda a, b: torch.ormqr(a, b[..., 0], a.flip(-1), left=False, transpose=True),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*FUNCTIONS, *(pytest.param(name, marks=sweep) for name in MORE)])
def test_values_and_gradients(name, dtype):
    a, b = random(2, 5, 5, dtype=dtype), random(2, 5, 2, dtype=dtype, seed=1)
    check((FUNCTIONS | MORE)[name], a.requires_grad_(), b.requires_grad_())


@pytest.mark.parametrize("name", ["lu", *(pytest.param(n, marks=sweep) for n in [*FUNCTIONS][1:])])
def test_compiled(name, fresh_compiler):
    a, b = random(2, 5, 5).requires_grad_(), random(2, 5, 2, seed=1).requires_grad_()
    check(FUNCTIONS[name], a, b, on_xla=torch.compile(FUNCTIONS[name], fullgraph=True))


@sweep
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_more_columns_than_a_block(dtype):
    def function(x):
        square = positive(x)
        spoiled = square - 1e4 * (torch.arange(size, device=x.device) == size - 3).diag()
        lus = linalg.lu_factor_ex(x), linalg.lu_factor_ex(x.mT)
        spectra = linalg.svdvals(x), linalg.eigvalsh(square)
        return lus, linalg.cholesky_ex(square), linalg.cholesky_ex(spoiled).info, spectra

    size = matrices.BLOCK + 13
    check(function, random(size, size + 6, dtype=dtype))


@sweep
def test_forward_mode_and_mapped_gradients():
    def function(x):
        mapped = torch.vmap(torch.func.grad(lambda m: linalg.solve(m, m[0] + 1).sum()), 1)
        return torch.func.jacfwd(linalg.inv)(x[:, 0]), mapped(x)

    check(function, random(2, 3, 2))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT], ids=["rows", "columns"])
def test_each_matrix_has_its_status(view):
    def function(x):
        x = view(x)
        return linalg.inv_ex(x).info, linalg.cholesky_ex(x).info, linalg.slogdet(x)

    rows = [
        # This and its transpose meet a zero at different steps, with no rounding on the way.
        [[2, 1, 0], [0, 0, 0], [0, 4, 1]],
        [[4, 2, 0], [2, 3, 0], [0, 0, -1]],
        torch.eye(3).tolist(),
    ]
    check(function, torch.tensor([*rows, [[0] * 3] * 3]))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT], ids=["rows", "columns"])
@pytest.mark.parametrize(
    "function", [linalg.inv, lambda x: linalg.solve(x, x.cos())], ids=["inv", "solve"]
)
def test_a_solution_is_column_major(function, view):
    x = (random(2, 5, 5) + 4 * torch.eye(5)).requires_grad_()
    check(lambda x: function(view(x)), x)
    assert function(view(x.to("xla"))).stride() == function(view(x)).stride()


@pytest.mark.parametrize(
    "function",
    [linalg.inv, linalg.cholesky, lambda x: linalg.solve(x, x)],
    ids=["inv", "cholesky", "solve"],
)
def test_a_singular_matrix_raises_at_the_call(function):
    with pytest.raises(linalg.LinAlgError, match=r"singular|not positive-definite"):
        function(torch.tensor([[1.0, 2], [2, 4]]).to("xla"))


def test_a_singular_matrix_raises_in_a_compiled_function(fresh_compiler):
    function = torch.compile(lambda x: linalg.inv(x * 2) + 1, fullgraph=True)
    x = torch.tensor([[1.0, 2], [2, 4]])
    torch.testing.assert_close(function((x + 1).to("xla")).cpu(), linalg.inv(x * 2 + 2) + 1)
    with pytest.raises(RuntimeError, match=r"linalg\.inv: the input matrix is singular"):
        function(x.to("xla")).cpu()


def test_a_recorded_step_solves_and_decomposes():
    def function(x):
        return linalg.solve(x, x[0] + 1), linalg.eigvalsh(x), torch.fft.rfft(x).abs()

    step = torch_xla_triton.replay(function)
    for seed in range(4):
        x = positive(random(3, 3, seed=seed))
        torch.testing.assert_close(step(x.to("xla")), function(x), check_device=False)
    with pytest.raises(RuntimeError, match="singular"):
        step(torch.ones(3, 3).to("xla"))[0].cpu()


def test_nans_and_wrong_pivots_raise_when_they_are_read():
    x = random(3, 3).to("xla")
    with pytest.raises(RuntimeError, match=r"linalg\.svd: .* contains nan"):
        linalg.svdvals(x * torch.nan).cpu()
    with pytest.raises(RuntimeError, match="pivot 0 is not between 1 and 3"):
        linalg.lu_solve(x, torch.arange(3).int().to("xla"), x).cpu()


@sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_decompositions_of_degenerate_matrices(dtype):
    x = random(7, 5, dtype=dtype)
    graded = x * torch.logspace(0, -20, 5)
    batch = torch.stack([x[:, :2] @ x[:2], x * 0, x * 0 + 1, torch.eye(7, 5), graded, x.triu(1)])

    def function(x):
        left, values, right = linalg.svd(x)
        own, vectors = linalg.eigh(x @ x.mH)
        rebuilt = left[..., :5] * values[..., None, :] @ right, vectors * own[:, None] @ vectors.mH
        return values, own, rebuilt, [each.mH @ each for each in (left, right, vectors)]

    check(function, batch, digits=5 if dtype is torch.float32 else 13)
