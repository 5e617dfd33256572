"""Runs this package and its peers on the same GPU, checks their results, and prints ratios."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import report


def _training(workload: str, way: str) -> tuple[str, str, bool]:
    return "training:run", f"{workload}/{way}", not way.startswith("xla")


# name -> (the benchmark, its variant, whether a peer runs it). The name's first part is its group.
CONTESTANTS = {
    **{
        f"{workload}/{way}": _training(workload, way)
        for workload, peers in report.PEERS.items()
        for way in ("xla", *peers)
    },
    **{
        f"decode/{side}/{size}": ("decoding:run", f"{side}/{size}", side == "cuda")
        for side in ("xla", "cuda")
        for size in report.DECODING_BATCHES
    },
    # Each finds the cache that its workload's own group has left.
    **{f"cached/{workload}": _training(workload, "xla+cached") for workload in report.PEERS},
    "uncompiled/llama": _training("llama", "xla+eager"),
    "large/xla": ("large_kernels:run", "xla", False),
    "large/cuda": ("large_kernels:run", "cuda", True),
    "launch/xla": ("tiny_launches:run", "xla", False),
    "launch/compiled": ("tiny_launches:run_compiled", "", False),
    "launch/cuda": ("tiny_launches:run", "cuda", True),
    "launch/jax": ("jax_launches:run", "", True),
    "scaling/1000": ("tiny_launches:run_scaling", "1000", False),
    "scaling/10000": ("tiny_launches:run_scaling", "10000", False),
    "attention/xla": ("attention:run", "xla", False),
    "attention/cuda": ("attention:run", "cuda", True),
    "norm/xla": ("liger_norm:run", "xla", False),
    "norm/cuda": ("liger_norm:run", "cuda", True),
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
        "--together",
        nargs="+",
        type=str.lower,
        default=[],
        metavar="GROUP,GROUP",
        help="groups that warm up at once, if the GPU has the memory, such as llama,moe",
    )
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    options.names = [name for name in CONTESTANTS if name.startswith(tuple(options.only))]
    if not options.names:
        parser.error(f"--only matches none of {list(CONTESTANTS)}")
    return options


def start(name: str, options: argparse.Namespace, scratch: str) -> subprocess.Popen[str]:
    benchmark, variant, is_peer = CONTESTANTS[name]
    python = options.peer_python if is_peer else options.python
    sharing = {"PJRT_ALLOCATOR_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return subprocess.Popen(
        [python, "-m", "benchmarks.worker", benchmark, variant, scratch],
        cwd=Path(__file__).parent.parent,
        env=os.environ | sharing,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def rounds(options: argparse.Namespace) -> list[list[str]]:
    """The contestants that warm up at once."""
    leaders = {group: text for text in options.together for group in text.split(",")}
    found: dict[str, list[str]] = {}
    for name in options.names:
        group = name.partition("/")[0]
        found.setdefault(leaders.get(group, group), []).append(name)
    return list(found.values())


def results_of(worker: subprocess.Popen[str]) -> dict[str, Any] | None:
    """Lets a worker that is ready run. None if it fails. It may still be exiting afterwards."""
    assert worker.stdin is not None and worker.stdout is not None
    results: dict[str, Any] = {}
    with contextlib.suppress(BrokenPipeError), worker.stdin:
        worker.stdin.write("go\n")
    for line in worker.stdout:
        if line == "done\n":
            return results
        results |= json.loads(line)
    return None


def main() -> int:
    options = parse_options()
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    figures: dict[str, Any] = {"gpu": subprocess.check_output(query, text=True).splitlines()[0]}
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        for names in rounds(options):
            print(f"{time.strftime('%X')} warming up {' '.join(names)}", file=sys.stderr)
            with contextlib.ExitStack() as stack:
                workers = {n: stack.enter_context(start(n, options, scratch)) for n in names}
                for worker in workers.values():
                    assert worker.stdout is not None
                    worker.stdout.readline()
                for name, worker in workers.items():
                    print(f"{time.strftime('%X')} running {name}", file=sys.stderr)
                    if (results := results_of(worker)) is None:
                        failures.append(f"{name} failed")
                    figures |= {f"{name}:{key}": value for key, value in (results or {}).items()}
                    if options.json:
                        options.json.write_text(json.dumps(figures, indent=1))
    print(report.table(figures))
    for failure in (failures := failures + report.diverging_losses(figures)):
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
