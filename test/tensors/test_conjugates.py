"""Conjugated and negated views have their values, wherever a tensor's memory is used."""

import copy
import io
import pickle

import pytest
import torch
import torch_xla.core.xla_model as xm
from support import affine, over
from torch_xla.utils import dlpack

VIEWS = {
    "conj": lambda z: z.conj(),
    "mH": lambda z: z.mH,
    "row of conj": lambda z: z.conj()[1],
    "conj of columns": lambda z: z[1:, ::2].conj(),
    "imag of conj": lambda z: z.conj().imag,
    "negated": lambda z: z.real._neg_view(),
}


def reloaded(value, save=torch.save, **options):
    save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def values(tensor):
    return tensor.cpu().resolve_conj().resolve_neg()


@pytest.fixture
def z():
    return torch.randn(3, 4, dtype=torch.complex64)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_copies(view, z):
    pair = [source := z.to("xla"), view(source)]
    for copies in [
        reloaded(pair),
        reloaded(pair, map_location="cpu"),
        reloaded(pair, xm.save),
        reloaded([z.clone(), view(z)], map_location="xla"),
        pickle.loads(pickle.dumps(pair)),
        copy.deepcopy(pair),
        [torch.from_numpy(tensor.numpy(force=True)) for tensor in pair],
    ]:
        assert torch.equal(values(copies[0]), z)
        assert torch.equal(values(copies[1]), values(view(z)))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_reach_the_source_until_it_is_resolved(view, z):
    results = []
    for source in z.clone(), z.to("xla"):
        view(source).resolve_conj().resolve_neg().mul_(3)
        view(source).unfold(-1, 2, 2).add_(2j if view(source).is_complex() else 2)
        results.append(source.cpu())
    torch.testing.assert_close(*results)


def test_a_launch_takes_the_values(z):
    pairs = torch.view_as_real(z.to("xla").conj().resolve_conj())
    negated = z.real.to("xla")._neg_view()
    for given, expected in (pairs, torch.view_as_real(z.conj_physical())), (negated, -z.real):
        out = torch.empty_like(given)
        over(affine, out, given, out, 2.0, 1.0)
        torch.testing.assert_close(out.cpu(), 2 * expected + 1)


def test_dlpack_refuses_until_it_is_resolved(z, on_gpu):
    if on_gpu and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    view = z.to("xla").conj()
    with pytest.raises(BufferError, match="conjugated"):
        dlpack.to_dlpack(view)
    assert torch.equal(torch.from_dlpack(view.resolve_conj()).cpu(), z.conj())
