"""Runs this package and its peers on the same GPU, checks their results, and prints ratios."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import correctness, report, schedule
from benchmarks.schedule import Contestant

# GiB of GPU memory in eager PyTorch, and otherwise.
_TRAINING_GIB = {
    "llama": (17, 13),
    "qwen": (27, 15),
    "moe": (5, 4),
    "gpt2": (15, 10),
    "bert": (15, 12),
    "vit": (10, 8),
    "resnet": (9, 8),
    "dit": (18, 14),
    "convnext": (9, 6),
    "unet": (4, 3),
    "flex": (24, 4),
    "wide": (18, 14),
    "wide8": (24, 15),
    "deep": (12, 8),
}
_JOB_GIB = {"classify": 8, "sft": 20, "embed": 2, "requests": 2}


def _training(workload: str, way: str) -> Contestant:
    after = {"xla+cached": f"{workload}/xla", "compile+graphs": f"{workload}/compile"}.get(way)
    gib = _TRAINING_GIB[workload][way != "eager"]
    return Contestant("training:run", f"{workload}/{way}", not way.startswith("xla"), gib, after)


def _job(name: str, way: str) -> Contestant:
    after = f"jobs/{name}/xla" if way == "xla+cached" else None
    is_ours = way.startswith("xla")
    return Contestant("jobs:run", f"{name}/{way}", not is_ours, _JOB_GIB[name], after, is_ours)


def _on_both(group: str, benchmark: str, gib: int, size: str = "") -> dict[str, Contestant]:
    return {
        f"{group}/{side}{size}": Contestant(benchmark, f"{side}{size}", side == "cuda", gib)
        for side in ("xla", "cuda")
    }


CONTESTANTS = {
    **{f"jobs/{name}/{way}": _job(name, way) for name in report.JOBS for way in report.JOB_WAYS},
    **{
        f"{workload}/{way}": _training(workload, way)
        for workload, peers in report.PEERS.items()
        for way in ("xla", *peers)
    },
    **{
        f"shallow/{name}/{way}": Contestant(
            "training:run_shallow", f"{name}/{way}", way != "xla", 4
        )
        for name in report.SHALLOW_WORKLOADS
        for way in ("xla", "eager")
    },
    **{f"cached/{workload}": _training(workload, "xla+cached") for workload in report.PEERS},
    **{
        f"uncompiled/{workload}/{name}": _training(workload, way)
        for workload in report.UNCOMPILED
        for name, way in (("xla", "xla+eager"), ("eager", "eager"))
    },
    **{
        f"decode/{name}/{way}": Contestant("decoding:run", f"{name}/{way}", way != "xla", 4)
        for name, (_, peer) in report.DECODING.items()
        for way in ("xla", peer)
    },
    **_on_both("attention", "attention:run", 12),
    **{
        name: contestant
        for case in report.FLEX_CASES
        for name, contestant in _on_both("flex_attention", "flex:run", 6, f"/{case}").items()
    },
    **_on_both("lstm", "recurrent:run", 3),
    **{
        name: contestant
        for case in report.LIBRARY_CASES
        for name, contestant in _on_both("library", "libraries:run", 6, f"/{case}").items()
    },
    **_on_both("large", "large_kernels:run", 6),
    **_on_both("launch", "tiny_launches:run", 1),
    "launch/compiled": Contestant("tiny_launches:run_compiled", "", False),
    "launch/jax": Contestant("jax_launches:run", "", True),
    "views/launches": Contestant("views:run_launches", "", False),
    "views/xla": Contestant("views:run_reshapes", "xla", False),
    "views/stock": Contestant("views:run_reshapes", "stock", False),
    "exchange/xla": Contestant("exchange:run", "", False, 10),
    "scaling/1000": Contestant("tiny_launches:run_scaling", "1000", False),
    "scaling/10000": Contestant("tiny_launches:run_scaling", "10000", False),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--python", default=sys.executable, help="the interpreter with this package"
    )
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        help="one with a CUDA build of torch, JAX, jax-triton, Liger and transformers",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        type=str.lower,
        default=[""],
        metavar="PREFIX",
        help=f"of {list(CONTESTANTS)}",
    )
    parser.add_argument(
        "--gib",
        type=float,
        help="GPU memory for those that prepare at once: all by default, 0 for one at a time",
    )
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    options.contestants = {
        name: contestant
        for prefix in options.only
        for name, contestant in CONTESTANTS.items()
        if name.startswith(prefix)
    }
    if not options.contestants:
        parser.error(f"--only matches none of {list(CONTESTANTS)}")
    return options


def start(contestant: Contestant, options: argparse.Namespace, scratch: str) -> schedule.Worker:
    python = options.peer_python if contestant.is_peer else options.python
    sharing = {"PJRT_ALLOCATOR_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # PyTorch would give each of them a thread for every core, and those spin.
    sharing["OMP_NUM_THREADS"] = "2"
    if contestant.preallocates:
        # A pool that grows counts whole blocks, which can double the peak of a small job.
        share = str(contestant.gib / gpu_gib())
        sharing |= {"PJRT_ALLOCATOR_PREALLOCATE": "true", "PJRT_ALLOCATOR_FRACTION": share}
    return subprocess.Popen(
        [python, "-m", "benchmarks.worker", contestant.benchmark, contestant.variant, scratch],
        cwd=Path(__file__).parent.parent,
        env=os.environ | sharing,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def ask_about_the_gpu(fields: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).splitlines()[0]


@functools.cache
def gpu_gib() -> float:
    return float(ask_about_the_gpu("memory.total")) / 1024


def conclude(figures: dict[str, Any]) -> int:
    """Prints what went wrong, and gives the exit status."""
    for name in correctness.unchecked(figures):
        print(f"{name} is not checked, since its eager run is missing", file=sys.stderr)
    failures = correctness.failures(figures)
    for name, fault in failures.items():
        reason = correctness.EXPECTED_FAILURES.get(name)
        how = f"failed as expected ({reason})" if reason else "FAILED"
        print(f"{name} {how}: {fault}", file=sys.stderr)
    return 1 if failures.keys() - correctness.EXPECTED_FAILURES.keys() else 0


def main() -> int:
    options = parse_options()
    figures: dict[str, Any] = {"gpu": ask_about_the_gpu("name,driver_version")}
    gib = gpu_gib() if options.gib is None else options.gib
    referee = correctness.Referee()
    with tempfile.TemporaryDirectory() as scratch:
        finished = schedule.run(options.contestants, lambda c: start(c, options, scratch), gib)
        for name, results in finished:
            figures |= referee.figures(name, results)
            if options.json:
                options.json.write_text(json.dumps(figures))
    print(report.text(figures))
    return conclude(figures)


if __name__ == "__main__":
    sys.exit(main())
