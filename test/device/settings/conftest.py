import itertools

import pytest
import torch

from torch_xla_triton.passes import pipeline
from torch_xla_triton.runtime import options

SIZES = itertools.count(17)


@pytest.fixture(autouse=True)
def default_settings(clean_graph):
    # Unlike an assignment, this works once PyTorch's own test utilities are imported.
    with torch.backends.cudnn.flags(enabled=True):
        yield
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "none"
    torch._C._set_fp32_precision_setter("generic", "all", "none")


@pytest.fixture
def compiled(monkeypatch):
    """Each program that XLA is given, with whether it must repeat to the bit."""
    programs, change = [], pipeline.rewrite

    def record(program, *args):
        changed = change(program, *args)
        is_deterministic = b"xla_gpu_deterministic_ops" in options.for_program("gpu", program)
        programs.append((changed, is_deterministic))
        return changed

    monkeypatch.setattr(pipeline, "rewrite", record)
    return programs


@pytest.fixture
def size():
    """One that gives graphs which no other test has compiled."""
    return next(SIZES)
