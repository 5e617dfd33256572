import pytest

from torch_xla_triton.fusion import roles


@pytest.fixture(autouse=True)
def small_arrays_are_fused(monkeypatch, fresh_compiler):
    monkeypatch.setenv("TORCH_XLA_TRITON_FUSION", "on")
    monkeypatch.setattr(roles, "LEAST_ELEMENTS", 1500)
