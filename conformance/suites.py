"""Where each suite comes from. Its release is the one that is installed."""

import importlib.metadata
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from conformance.outcomes import ERROR, MEMORY_BOUND, WRONG_VALUE, ExpectedFailure

_UNUSED = shutil.ignore_patterns("resources", "docs", "examples", "benchmark", "tutorials")


class Suite(NamedTuple):
    distribution: str
    # Takes a version and a scratch folder, and gives the folder that has `test`.
    download: Callable[[str, Path], Path]
    # Below that folder.
    tests: tuple[str, ...]
    # Modules that make tensors for the tests, apart from those in the folder.
    helpers: tuple[str, ...]
    expected_failures: tuple[ExpectedFailure, ...] = ()
    # Files whose tests leave changes behind, which can fail a later one on any device.
    untidy: tuple[str, ...] = ()

    def fetch(self, downloads: Path) -> Path:
        version = importlib.metadata.version(self.distribution)
        root = downloads / f"{self.distribution}-{version}"
        if not root.exists():
            with tempfile.TemporaryDirectory() as scratch:
                shutil.copytree(self.download(version, Path(scratch)), root, ignore=_UNUSED)
        return root


def _from_sdist(version: str, scratch: Path) -> Path:
    options = ["--quiet", "--no-deps", "--no-binary=liger-kernel", f"--dest={scratch}"]
    subprocess.run(["pip", "download", *options, f"liger-kernel=={version}"], check=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    return next(scratch.glob("*/test")).parent


def _from_conda_forge(version: str, scratch: Path) -> Path:
    options = ["--yes", "--quiet", "--no-deps", "--download-only", "--channel=conda-forge"]
    where = [f"--root-prefix={scratch}", "--name=tests"]
    subprocess.run(["micromamba", "create", *options, *where, f"triton={version}"], check=True)
    return next(scratch.glob("**/test-files/**/python/test")).parent


_LIGER_FAILURES = (
    ExpectedFailure(
        "test/transformers/test_fused_linear_score_centering.py"
        "::test_peak_memory_does_not_scale_with_tokens_times_vocab",
        MEMORY_BOUND,
        # Whole blocks explain a peak below 400 MiB. Keeping every chunk's logits would take more.
        r"peak [23]\d\d\.\d MiB",
        "XLA's allocator counts whole blocks, so the peak is more than the graph asks for.",
    ),
    ExpectedFailure(
        "test/transformers/test_swiglu.py::test_triton_silumul_cuda_graph",
        ERROR,
        "A CUDA graph cannot capture",
        "A CUDA graph cannot hold XLA's work.",
    ),
    ExpectedFailure(
        "test/ops/test_fused_linear_cross_entropy.py"
        "::TestFusedLinearCrossEntropyAddmm::test_mm_out_gate_uses_legacy_autocast_query_on_old_torch",
        ERROR,
        "takes 0 positional arguments",
        "It replaces torch.is_autocast_enabled with an old form, which cannot be asked about XLA.",
    ),
    ExpectedFailure(
        "test/ops/test_fused_linear_cross_entropy.py::TestFusedLinearCrossEntropyAddmm"
        "::test_buffer_amp_gates_preserve_matmul_and_bias_semantics",
        WRONG_VALUE,
        r"[aA]bsolute difference: [\d.]+e-0[5-9]\b[\s\S]*for item \[[02]\]",
        "It wants equal bits from two graphs, of which one adds a product before rounding it.",
    ),
    ExpectedFailure(
        "test/transformers/test_attn_res.py::test_attn_res_int32_offset_overflow",
        WRONG_VALUE,
        r"mismatched elements: 5\s+Mismatch at index \(0, 29129, 261\)",
        "Its reference errs in one token of XLA's random data, as it does on CUDA with that data.",
    ),
    ExpectedFailure(
        "test/ops/test_fused_linear_cross_entropy.py::TestFusedLinearCrossEntropyAddmm"
        "::test_reduction_none_reenters_with_reusable_buffers",
        WRONG_VALUE,
        r"absolute difference: 0\.000\d+ [\s\S]*for item \[0\]\[0\]",
        "It wants equal logits from two graphs, of which one adds the bias before rounding.",
    ),
)

SUITES = {
    "triton": Suite(
        "triton", _from_conda_forge, ("test/unit/language",), ("triton._internal_testing",)
    ),
    "liger": Suite(
        "liger-kernel",
        _from_sdist,
        ("test/transformers", "test/ops"),
        (),
        _LIGER_FAILURES,
        untidy=("test/transformers/test_monkey_patch.py",),
    ),
}
