"""For tests in which a check fails on the device."""

import contextlib
import gc

import pytest
import torch_xla


def raising(message):
    return pytest.raises(RuntimeError, match=message)


@pytest.fixture(autouse=True)
def no_failure_is_left():
    """Nor is the next test's first sync quiet, as the one after an error is."""
    yield
    gc.collect()
    with contextlib.suppress(RuntimeError):
        torch_xla.sync(wait=True)
    torch_xla.sync(wait=True)
