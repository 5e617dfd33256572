"""Runs Liger's and Triton's own tests on XLA tensors, and reruns the failures on CUDA tensors."""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance import outcomes
from conformance.outcomes import Record
from conformance.suites import SUITES, Suite
from conformance.worker import Job

_CANNOT_START = 2


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("--only", type=str.lower, choices=SUITES, help="one suite")
    add("--sample", type=int, default=500, help="tests of each suite, not counting skipped ones")
    add("--skip", type=int, default=0, help="tests to pass over first, to go on from another run")
    add("-k", dest="keyword", default="", help="as for pytest")
    add("--processes", type=int, default=min(8, os.cpu_count() or 1))
    add("--timeout", type=float, default=120, help="seconds for one test")
    add("--budget", type=float, default=math.inf, help="seconds until no more tests start on XLA")
    add("--downloads", type=Path, default=Path("build/conformance"), help="where tests are kept")
    add("--output", type=Path, default=Path("build/conformance/results"))
    add("--download-only", action="store_true", help="to take them to a machine that is offline")
    return parser.parse_args()


def _work(job: Job, root: Path) -> None:
    """Keeps one worker going until the list is done."""
    search = [Path(__file__).parent.parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    variables = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, search)),
        "PJRT_ALLOCATOR_PREALLOCATE": "false",
        "TORCH_XLA_TRITON_CACHE": "off",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
    }
    folder = Path(job.results)
    while time.time() < job.deadline:
        claimed = len(list(folder.glob("*.json")))
        with (folder / "log.txt").open("a") as log:
            status = subprocess.run(
                [sys.executable, "-m", "conformance.worker"],
                input=json.dumps(job._asdict()).encode(),
                cwd=root,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            ).returncode
        if status == 0:
            return
        if status == _CANNOT_START or claimed == len(list(folder.glob("*.json"))):
            sys.exit(f"The tests do not start on {job.device}: see {log.name}")


def _read(file: Path) -> Record:
    record = json.loads(file.read_text())
    if record["outcome"] == "running":
        stack = file.with_suffix(".stack").read_text()
        outcome = outcomes.TIMEOUT if stack.startswith("Timeout") else outcomes.CRASH
        record |= {"outcome": outcome, "message": stack[:4000]}
    return record


def _run(job: Job, root: Path, processes: int) -> dict[str, Record]:
    folder = Path(job.results)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(lambda _: _work(job, root), range(processes)))
    return {record["test"]: record for record in map(_read, folder.glob("*.json"))}


def _rerun(
    job: Job, tests: list[str], folder: str, root: Path, processes: int
) -> dict[str, Record]:
    if not tests:
        return {}
    job = job._replace(
        tests=sorted({test.partition("::")[0] for test in tests}),
        only=tests,
        results=str(Path(job.results).with_name(folder)),
        skip=0,
        sample=len(tests),
        deadline=math.inf,
    )
    return _run(job, root, min(processes, len(tests)))


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def _check(name: str, suite: Suite, root: Path, options: argparse.Namespace) -> bool:
    # Without an `__init__.py`, pytest imports a test under the name of its file.
    loose = [
        file for file in root.glob("test/**/*.py") if not (file.parent / "__init__.py").exists()
    ]
    modules = {file.stem for file in loose if file.stem.isidentifier()}
    job = Job(
        device="xla",
        tests=list(suite.tests),
        as_cuda=["test", *sorted(modules), *suite.helpers],
        results=str(options.output.resolve() / name / "xla"),
        only=[],
        first=[failure.test for failure in suite.expected_failures],
        keyword=options.keyword,
        skip=options.skip,
        sample=options.sample,
        timeout=options.timeout,
        deadline=time.time() + options.budget,
    )
    on_xla = _run(job, root, options.processes)
    disturbed = [
        test
        for test, record in on_xla.items()
        if record["outcome"]
        in (outcomes.FAILURES if test.startswith(suite.untidy) else outcomes.CROWDED)
    ]
    on_xla |= _rerun(job, disturbed, "xla-alone", root, processes=1)
    failed = [
        test
        for test, record in on_xla.items()
        if record["outcome"] in outcomes.FAILURES
        and not outcomes.expected_reason(record, suite.expected_failures)
    ]
    on_cuda = {}
    if _has_cuda():
        on_cuda = _rerun(job._replace(device="cuda"), failed, "cuda", root, options.processes)
    elif failed:
        print("There is no CUDA device, so the failures were not rerun.")
    return report(name, suite, on_xla, on_cuda)


def _gist(message: str) -> str:
    """The first lines after the stack, or the top of the stack if that is all there is."""
    return " ".join(re.split(r'  File ".*\n(?:    .*\n)+', message)[-1].split())[:300]


def report(name: str, suite: Suite, on_xla: dict[str, Record], on_cuda: dict[str, Record]) -> bool:
    """Whether tests have passed, and each failure is expected or is one on CUDA tensors too."""
    counts: Counter[str] = Counter()
    for test, record in sorted(on_xla.items()):
        outcome = record["outcome"]
        if reason := outcomes.expected_reason(record, suite.expected_failures):
            print(f"expected {outcome}: {test}\n    {reason}")
            outcome = "expected failure"
        elif outcomes.fails_on_cuda_too(record, on_cuda.get(test)):
            outcome = "not passed on CUDA either"
        elif outcome in outcomes.FAILURES:
            print(f"UNEXPECTED {outcome}: {test}\n    {_gist(record['message'])}")
        counts[outcome] += 1
    unexpected = sum(counts[outcome] for outcome in outcomes.FAILURES)
    counted = counts["passed"] + counts["expected failure"] + unexpected
    print(f"{name}: {counts['passed']} of {counted} pass: {dict(counts)}")
    return counts["passed"] > 0 and not unexpected


def main() -> int:
    options = _parse_arguments()
    is_met = True
    for name in [options.only] if options.only else SUITES:
        root = SUITES[name].fetch(options.downloads.resolve())
        if not options.download_only:
            is_met &= _check(name, SUITES[name], root, options)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
