"""Each range of seeds has a process of its own, so that a crash can name its seed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from torch_xla_triton.runtime import backend
from whole_programs import checking, generating, vocabulary
from whole_programs.checking import Line

SWEEP, CHUNK = 5000, 125


def check_seeds(first, count, *options):
    process = subprocess.run(
        [sys.executable, "-m", "whole_programs", str(first), str(count), *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    # Of the seeds that it printed, only those that failed, or that it ended in, are left.
    report = re.sub(r"seed \d+\n(?=seed)", "", process.stdout)
    assert process.returncode == 0, f"status {process.returncode}\n{report}\n{process.stderr}"
    assert f"{count} passed" in report
    return report


@pytest.mark.subprocess
def test_a_sample():
    check_seeds(60, 25)


@pytest.mark.subprocess
def test_a_sample_in_tiny_graphs():
    check_seeds(60, 8, "--cut")


@pytest.mark.sweep
@pytest.mark.subprocess
@pytest.mark.timeout(0)  # The process ends itself if a program hangs.
@pytest.mark.parametrize("first", range(0, SWEEP, CHUNK))
def test_many(first):
    check_seeds(first, CHUNK, *["--cut"] * (first % (4 * CHUNK) == 0))


@pytest.mark.sweep
@pytest.mark.subprocess
@pytest.mark.skipif(len(backend.current().gpus) not in (0, 4), reason="needs four devices")
@pytest.mark.timeout(0)
@pytest.mark.parametrize("first", range(0, 4 * CHUNK, CHUNK))
def test_many_with_sharded_launches(first):
    assert re.search(r"[1-9]\d* launches were split", check_seeds(first, CHUNK, "--sharded"))


def test_a_seed_decides_its_program():
    assert generating.program(1) == generating.program(1) != generating.program(2)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda x: x + 1, "Wrong value of t2"),
        (lambda x: x.detach(), "Wrong memory of t2"),
        (lambda x: x.view(3), "RuntimeError"),
    ],
)
def test_a_fault_is_found_and_shrunk(monkeypatch, fault, found):
    names = vocabulary.names
    monkeypatch.setattr(
        vocabulary,
        "names",
        lambda device: names(device) | {"twin": fault if device == "xla" else lambda x: x.clone()},
    )
    needed = [Line("t0 = data(1, (4,)).to(device)"), Line("t2 = twin(t0)")]
    program = [needed[0], Line("t1 = t0 * 2"), Line("sync()"), needed[1], Line("t3 = t2 + t1")]
    shrunk, failure = checking.shrink(program, checking.check(program))
    assert shrunk == needed
    assert str(failure).startswith(found)
