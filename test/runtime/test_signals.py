"""A signal that arrives while the adapter calls back into Python."""

import os
import signal
import time

import pytest
import torch
from support import assert_equal, xla

from torch_xla_triton.passes import pipeline
from torch_xla_triton.runtime import cache


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("owner", "name", "size"), [(pipeline, "rewrite", 1237), (cache, "folder", 1249)]
)
def test_its_exception_is_not_lost(owner, name, size, monkeypatch, capfd, clean_graph):
    original = getattr(owner, name)

    def interrupted(*args):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.01)
        return original(*args)

    x = torch.randn(size)
    result = xla(x).flip(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        result.cpu()
        time.sleep(0.01)
    assert_equal(result, x.flip(0))
    assert "KeyboardInterrupt" not in capfd.readouterr().err
