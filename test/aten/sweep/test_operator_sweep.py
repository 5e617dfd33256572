"""Runs operator_sweep.py: a seeded sample by default, and all of it with --sweeps."""

import pathlib
import subprocess
import sys

import pytest

PARTS = 24
pytestmark = pytest.mark.subprocess


def sweep(*arguments):
    script = pathlib.Path(__file__).with_name("operator_sweep.py")
    process = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr[-4000:]
    assert " operators, 0 faults" in process.stdout


def test_a_sample_of_operators():
    sweep("--operators=5", "--samples=2", "--seed=1")


def test_a_sample_of_error_inputs():
    sweep(
        "--inputs=refused",
        "--dtypes=float32",
        "--samples=1",
        "take",
        "cat",
        "gather",
        "add*",
        "*pool1d",
    )


@pytest.mark.sweep
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator(part):
    sweep(f"--part={part}/{PARTS}")
