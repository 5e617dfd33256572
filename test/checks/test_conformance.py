"""The conformance run excuses a listed test only for the failure that is listed."""

import argparse
import math

import pytest

from conformance import __main__ as conformance
from conformance import outcomes
from conformance.outcomes import ERROR, MEMORY_BOUND, OUT_OF_MEMORY, TIMEOUT, WRONG_VALUE
from conformance.suites import Suite
from conformance.worker import Job

TESTS = """
import pathlib, types
import pytest

cuda = types.SimpleNamespace(max_memory_allocated=lambda: 274)

class OutOfMemoryError(RuntimeError): ...

@pytest.mark.parametrize("value, limit", [(1, 300), (1, 272), (2, 272)])
def test_bounded(value, limit):
    peak = cuda.max_memory_allocated()
    assert value < 2, f"peak {peak}"
    assert (
        peak < limit
    ), f"peak {peak}"

def test_peak_of_a_curve():
    peak = 3
    assert peak < 2

def test_raises():
    raise NotImplementedError("no graphs")

def test_crowded_once():
    if not (mark := pathlib.Path("has run")).exists():
        mark.touch()
        raise OutOfMemoryError
"""
UNTIDY_TESTS = """
import pytest

patched = []

@pytest.mark.parametrize("name", "ab")
def test_patch(name):
    patched.append(name)
    assert patched == [name]
"""
BOUNDED = "test/test_it.py::test_bounded"
LISTED = (outcomes.ExpectedFailure(BOUNDED, MEMORY_BOUND, r"peak 2\d\d", "Whole blocks."),)
SUITE = Suite("it", None, ("test",), (), LISTED, untidy=("test/test_untidy.py",))


@pytest.mark.subprocess
def test_a_run_tells_its_failures_apart(tmp_path, monkeypatch, capsys):
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "test_it.py").write_text(TESTS)
    (tmp_path / "test" / "test_untidy.py").write_text(UNTIDY_TESTS)
    # These tests have no tensors, and a worker for CUDA starts much sooner than one for XLA.
    monkeypatch.setattr(conformance, "Job", lambda **fields: Job(**fields | {"device": "cuda"}))
    monkeypatch.setattr(conformance, "_has_cuda", lambda: False)
    options = argparse.Namespace(
        output=tmp_path, keyword="", skip=0, sample=9, timeout=60, budget=math.inf, processes=1
    )
    assert not conformance._check("it", SUITE, tmp_path, options)
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if "::" in line] == [
        f"expected memory bound: {BOUNDED}[1-272]",
        f"UNEXPECTED wrong value: {BOUNDED}[2-272]",
        "UNEXPECTED wrong value: test/test_it.py::test_peak_of_a_curve",
        "UNEXPECTED error: test/test_it.py::test_raises",
    ]
    assert lines[-1].startswith("it: 4 of 8 pass")


def records(**tests):
    return {
        f"test/test_it.py::{name}": {
            "test": f"test/test_it.py::{name}",
            "outcome": outcome,
            "message": text,
        }
        for name, (outcome, text) in tests.items()
    }


@pytest.mark.parametrize(
    ("test", "outcome", "message", "on_cuda", "is_excused"),
    [
        ("test_bounded", MEMORY_BOUND, "peak 274", None, True),
        ("test_bounded", MEMORY_BOUND, "peak 700", None, False),
        ("test_bounded", WRONG_VALUE, "peak 274", None, False),
        ("test_bounded", ERROR, "peak 274", None, False),
        ("test_other", MEMORY_BOUND, "peak 274", None, False),
        ("test_other", ERROR, "", "passed", False),
        ("test_other", WRONG_VALUE, "", WRONG_VALUE, True),
        ("test_other", WRONG_VALUE, "", OUT_OF_MEMORY, False),
        ("test_other", TIMEOUT, "", TIMEOUT, True),
    ],
)
def test_one_failure_among_many_passes(test, outcome, message, on_cuda, is_excused):
    passes = {f"test_{number}": ("passed", "") for number in range(499)}
    on_xla = records(**passes, **{test: (outcome, message)})
    reruns = records(**{test: (on_cuda, "")}) if on_cuda else {}
    assert conformance.report("it", SUITE, on_xla, reruns) == is_excused


def test_a_run_of_no_tests_fails():
    assert not conformance.report("it", SUITE, {}, {})
