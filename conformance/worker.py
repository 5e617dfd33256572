"""One pytest process. All of a run's workers take their tests from one list, in one order.

A worker claims a test by creating a file, and then writes the outcome into it. So the file of a
test that has crashed its worker still says "running".
"""

import faulthandler
import itertools
import json
import os
import random
import re
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from conformance import outcomes

# After one of these, the process cannot use the GPU again.
_FATAL = ("CUDA_ERROR_", "CUDA error", "illegal memory access")
# XLA never gives memory back, so after a large test a new process makes room for the others.
_MAX_KEPT_BYTES = 8 << 30


class Job(NamedTuple):
    device: str
    tests: list[str]
    as_cuda: list[str]
    results: str
    # Only these tests, if any are given.
    only: list[str]
    # The test functions that are run first, so that every sample has them.
    first: list[str]
    keyword: str
    skip: int
    sample: int
    timeout: float
    deadline: float


def spread(items: list[Any], first: list[str]) -> list[Any]:
    """One random case of each test function, then a second of each, and so on."""
    shuffled = sorted(items, key=lambda item: item.nodeid)
    random.Random(0).shuffle(shuffled)
    cases = defaultdict(list)
    for item in shuffled:
        cases[outcomes.function_of(item.nodeid)].append(item)
    functions = sorted(cases)
    random.Random(0).shuffle(functions)
    functions.sort(key=lambda function: function not in first)
    rounds = itertools.zip_longest(*(cases[function] for function in functions))
    return [item for item in itertools.chain.from_iterable(rounds) if item]


def _has_used_cuda() -> bool:
    from torch_xla_triton.launch import driver

    return driver.cuda_in_use()


def _peak_bytes() -> int:
    import torch

    from torch_xla_triton.runtime import backend

    return torch.cuda.max_memory_allocated("xla") if backend.current().on_gpu else 0


def _compilations() -> tuple[int, float]:
    """How many graphs XLA has compiled, and in how many seconds."""
    xla = sys.modules.get("torch_xla")
    count, nanoseconds, _ = (xla and xla._XLAC._xla_metric_data("CompileTime")) or (0, 0, ())
    return count, nanoseconds / 1e9


def _without_pytest(traceback: str) -> str:
    return re.sub(r'  File ".*/(_pytest|pluggy|conformance)/.*\n(    .*\n)*', "", traceback)


class Runner:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._record: dict[str, Any] = {}

    def pytest_runtestloop(self, session: Any) -> bool:
        job, folder = self._job, Path(self._job.results)
        items = [item for item in session.items if not job.only or item.nodeid in job.only]
        for position, item in enumerate(spread(items, job.first)[job.skip :]):
            counted = len(list(folder.glob("*.json"))) - len(list(folder.glob("*.skipped")))
            if counted >= job.sample or time.time() > job.deadline:
                break
            try:
                (folder / f"{position}.json").touch(exist_ok=False)
            except FileExistsError:
                continue
            self._run(item, folder / f"{position}.json")
        return True

    def _run(self, item: Any, file: Path) -> None:
        self._record = {"test": item.nodeid, "outcome": "running", "message": ""}
        file.write_text(json.dumps(self._record))
        start, compiled = time.perf_counter(), _compilations()
        with file.with_suffix(".stack").open("w") as stack:
            faulthandler.enable(stack)
            faulthandler.dump_traceback_later(self._job.timeout, exit=True, file=stack)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
        file.with_suffix(".stack").unlink()
        # Such a test proves nothing about XLA, and would change what "cuda" means to later ones.
        if self._job.device == "xla" and _has_used_cuda():
            self._record["message"] += "\nCUDA error: the test has made real CUDA tensors."
            if self._record["outcome"] == "passed":
                self._record["outcome"] = "passed, but with CUDA tensors"
        graphs, compile_seconds = (
            now - then for now, then in zip(_compilations(), compiled, strict=True)
        )
        self._record |= {"graphs": graphs, "compile_seconds": compile_seconds}
        file.write_text(json.dumps(self._record | {"seconds": time.perf_counter() - start}))
        if self._record["outcome"] == "skipped":
            file.with_suffix(".skipped").touch()
        is_broken = any(text in self._record["message"] for text in _FATAL)
        if is_broken or (self._job.device == "xla" and _peak_bytes() > _MAX_KEPT_BYTES):
            os._exit(1)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> Any:
        report = yield
        if self._record["outcome"] == "running" and (call.when == "call" or not report.passed):
            self._record["outcome"] = report.outcome
            if report.failed:
                # A strict xfail that passes has failed with no exception.
                kind = outcomes.kind_of_failure(call.excinfo) if call.excinfo else outcomes.ERROR
                self._record["outcome"] = kind
                self._record["message"] = _without_pytest(report.longreprtext)[-4000:]
        return report


def main(job: Job) -> None:
    if job.device == "xla":
        import torch_xla_triton

        with warnings.catch_warnings(action="ignore"):  # The tests are not on the path yet.
            torch_xla_triton.init(as_cuda=job.as_cuda)
    # pytest's own rewriting of asserts would load the tests past `as_cuda`.
    options = ["--assert=plain", "--continue-on-collection-errors", "--tb=native", "--quiet"]
    isolated = ["-c", os.devnull, "--rootdir=.", "--confcutdir=.", "-p", "no:faulthandler"]
    # Its tests launch their kernels in another process, which would use CUDA tensors.
    options.append("--ignore-glob=*/test_subprocess.py")
    status = pytest.main([*options, *isolated, "-k", job.keyword, *job.tests], [Runner(job)])
    sys.stdout.flush()
    os._exit(0 if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else 2)


if __name__ == "__main__":
    main(Job(**json.load(sys.stdin)))
