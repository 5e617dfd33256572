"""One suite for both back ends. It takes the GPU if there is one, unless PJRT_DEVICE=HOST."""

import gc
import os
import subprocess
import sys
import textwrap

import pytest

# Many test processes share one GPU.
os.environ.setdefault("PJRT_ALLOCATOR_PREALLOCATE", "false")
os.environ.setdefault("CPU_NUM_DEVICES", "2")
# No test depends on the user's cache, or adds to it.
os.environ["TORCH_XLA_TRITON_CACHE"] = "off"

import torch_xla_triton

torch_xla_triton.init()

import torch  # noqa: E402
import torch_xla  # noqa: E402

from torch_xla_triton import _tensors  # noqa: E402
from torch_xla_triton.runtime import backend  # noqa: E402
from torch_xla_triton.steps import reporting  # noqa: E402
from torch_xla_triton.xla.custom_call import CustomCall  # noqa: E402

# Autograd counts devices once, so a backward pass on the CPU must not come first.
torch_xla.device()

TEST_FOLDER = os.path.dirname(__file__)
CAPABILITY = min((gpu.capability for gpu in backend.current().gpus), default=0)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, without a GPU"
    )
    parser.addoption("--sweeps", action="store_true", help="also run the long sweeps")


def pytest_itemcollected(item):
    if "run_program" in item.fixturenames:
        item.add_marker("subprocess")


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper"} and not CAPABILITY:
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("needs a GPU")
    if "sweep" in marks and not item.config.getoption("--sweeps"):
        pytest.skip("needs --sweeps")
    if "hopper" in marks and CAPABILITY < 90:
        pytest.skip("needs compute capability 9.0")
    if "host" in marks and CAPABILITY:
        pytest.skip("is about the host back end")


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Keeps modules and caches out of the collections that follow, which would take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_learned():
    """Similar slices or graphs in different tests would pass for one that keeps changing."""
    _tensors.forget_positions()
    _tensors.forget_variation()
    # A test may have changed what a layer does.
    _tensors.forget_repeats()


# The helpers that read results compile a graph for every test, which is no cause for a warning.
reporting.watch = None


@pytest.fixture(autouse=True)
def settable_flags():
    """PyTorch's samples of operators freeze `torch.backends` when they are imported."""
    with torch.backends.__allow_nonbracketed_mutation():
        yield


@pytest.fixture
def on_gpu():
    return bool(CAPABILITY)


@pytest.fixture
def run_program(tmp_path):
    """Runs Python source in a new process and returns it, finished. None unsets a variable.

    The process can import the modules of this folder, and inherits the back end in PJRT_DEVICE.
    """

    def run(source, *, check=True, launcher=(), **variables):
        program = tmp_path / "program.py"
        program.write_text(textwrap.dedent(source))
        path = os.pathsep.join(filter(None, [TEST_FOLDER, os.environ.get("PYTHONPATH")]))
        merged = {**os.environ, "PYTHONPATH": path, **variables}
        process = subprocess.run(
            [sys.executable, *launcher, str(program)],
            env={name: str(value) for name, value in merged.items() if value is not None},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert not check or process.returncode == 0, process.stdout + process.stderr
        return process

    return run


@pytest.fixture
def clean_graph():
    """For tests that count compilations: nothing of an earlier test is pending."""
    gc.collect()
    torch_xla.sync(wait=True)


@pytest.fixture
def limits(monkeypatch):
    """Sets the figures of csrc/torch/cut_limits.h for one test."""

    def change(**figures):
        for name, figure in figures.items():
            monkeypatch.setattr(torch_xla_triton._tensors.cut_limits, name, figure)
        torch_xla.sync()

    return change


@pytest.fixture
def fresh_compiler(clean_graph):
    torch.compiler.reset()


@pytest.fixture
def full_precision():
    """PyTorch's default lets convolutions use TF32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
        # `Trainer` turns TF32 on when it compiles. `flags` cannot read what that leaves.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch._C._set_fp32_precision_setter("generic", "all", "none")


@pytest.fixture
def fresh_nodes(monkeypatch):
    """For tests that change what a node would be traced as."""
    monkeypatch.setattr("torch_xla_triton.nodes._nodes", {})


@pytest.fixture
def lowered_calls(monkeypatch):
    """Every custom call that is put into an XLA graph."""
    calls, lower = [], CustomCall.__call__
    monkeypatch.setattr(
        CustomCall, "__call__", lambda call, inputs: calls.append(call) or lower(call, inputs)
    )
    return calls


@pytest.fixture
def compiled_products(monkeypatch):
    """The number of matrix products in each graph that is compiled."""
    from torch_xla_triton.passes import pipeline

    counts = []

    def count(module):
        counts.append(sum(i.opcode == "dot" for c in module.computations for i in c.instructions))

    monkeypatch.setattr(pipeline, "PASSES", [pipeline.Pass("count", count), *pipeline.PASSES])
    return counts
