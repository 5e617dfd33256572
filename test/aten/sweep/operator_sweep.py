"""Checks the values and gradients of the operators in PyTorch's `op_db` against the CPU.

    python test/aten/sweep/operator_sweep.py --dtypes float32 int8 --samples 20 'linalg.*' cumsum

Each worker is forked before XLA starts, so one that crashes is cheap to replace.
"""

import argparse
import fnmatch
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import time
import warnings

import torch_xla_triton  # isort: skip

import known_differences
import operator_calls
import operator_checks
import torch
from operator_checks import INPUTS

# Some operators loop until they converge, which they may never do on a NaN.
SECONDS_FOR_A_CALL = 200


def _work(pipe, options):
    """Answers each task with findings, descriptions of the calls that it makes, and "done"."""
    torch.set_num_threads(1)
    os.environ.setdefault("PJRT_ALLOCATOR_PREALLOCATE", "false")  # The workers share a GPU.
    torch_xla_triton.init()
    # The device is to compute each sample, however many sizes an operator has had.
    torch_xla_triton._tensors.cut_limits.compiled_sizes = 0 if options.on_host else 1 << 30
    warnings.simplefilter("ignore")

    def announce(call):
        signal.alarm(SECONDS_FOR_A_CALL)
        pipe.send(call and str(call))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        while True:
            task = pipe.recv()
            for finding in operator_checks.check(*task, options.samples, options.seed, announce):
                pipe.send(finding)
            signal.alarm(0)
            pipe.send("done")


class _Worker:
    def __init__(self, options):
        self.pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=_work, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()
        self.tasks, self.last_call = [], None

    def crash(self):
        """The finding, unless it was a kernel of the CPU's that ended the process."""
        self.process.join()
        if self.last_call is not None or self.process.exitcode > 0:
            detail = f"{self.last_call}: exit status {self.process.exitcode}"
            yield operator_checks.Finding(*self.tasks[0], "crash", detail)


def sweep(batches, options):
    """Yields findings. A batch is a list of tasks that can share their compiled graphs."""
    batches, busy, idle = batches[::-1], {}, []
    while batches or busy:
        while batches and len(busy) < options.workers:
            worker = idle.pop() if idle else _Worker(options)
            worker.tasks = batches.pop()
            worker.pipe.send(worker.tasks[0])
            busy[worker.pipe] = worker
            if options.verbose:
                print(time.strftime("%X"), *worker.tasks[0], file=sys.stderr)
        for pipe in multiprocessing.connection.wait(list(busy)):
            worker = busy[pipe]
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                yield from busy.pop(pipe).crash()
                batches += filter(None, [worker.tasks[1:]])
                continue
            if isinstance(message, operator_checks.Finding):
                yield message
            elif message != "done":
                worker.last_call = message
            elif rest := worker.tasks[1:]:
                worker.tasks = rest
                pipe.send(rest[0])
            else:
                idle.append(busy.pop(pipe))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the operators' names")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int64"])
    parser.add_argument("--inputs", nargs="+", default=INPUTS, choices=INPUTS)
    parser.add_argument("--samples", type=int, default=6, help="of each operator, in each dtype")
    parser.add_argument("--operators", type=int, help="check only this many, at random")
    parser.add_argument("--part", default="0/1", help="such as 2/8: every eighth, from the third")
    parser.add_argument("--start", help="resume at this operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--errors", action="store_true", help="also list what raises only on XLA")
    parser.add_argument("--on-host", action="store_true", help="compile only what the host cannot")
    parser.add_argument("--verbose", action="store_true", help="show progress")
    options = parser.parse_args()
    names = [
        name
        for name in operator_calls.OPERATORS
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns)
        and not known_differences.is_left_out(name)
    ]
    part, parts = map(int, options.part.split("/"))
    names = names[names.index(options.start) if options.start else 0 :][part::parts]
    if options.operators:
        names = random.Random(options.seed).sample(names, options.operators)
    batches = [
        [(name, dtype, inputs) for inputs in options.inputs]
        for dtype in options.dtypes
        for name in names
    ]
    faults = 0
    for finding in sweep(batches, options):
        is_fault = finding.fault != "error" and not known_differences.explains(finding)
        faults += is_fault
        if is_fault or (finding.fault == "error" and options.errors):
            print(finding, flush=True)
    print(f"{len(names)} operators, {faults} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
