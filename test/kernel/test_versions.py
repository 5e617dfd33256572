import pytest
import triton

from torch_xla_triton.kernel import jit


def test_an_untested_triton_warns(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.10.0+git123")
    with pytest.warns(UserWarning, match=r"tested with Triton 3\.5 to 3\.9, not 3\.10"):
        jit.check_version()


def test_an_old_triton_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.4.0")
    with pytest.raises(RuntimeError, match=r"3\.4\.0 is too old"):
        jit.check_version()
