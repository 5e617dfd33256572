"""Checks the programs of a range of seeds, and prints those that fail, shrunk."""

import argparse
import faulthandler
import gc
import os
import sys
import time
import warnings

import torch_xla

import torch_xla_triton
from torch_xla_triton.passes import early_results
from torch_xla_triton.runtime import backend

# Seconds, after which a program counts as hung.
PATIENCE = 120
# Every graph is new and tiny. With these, the host back end compiles them five times as fast.
QUICK_COMPILING = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"


def cut_often(seed):
    limits = torch_xla_triton._tensors.cut_limits
    limits.pending_nodes = (5, 17, 1 << 17)[seed % 3]
    limits.longest_part = (2, 5, 11, 1 << 17)[seed % 4]
    limits.compiled_sizes = 0
    early_results.LEAST_LATER_WORK = 1


def main():
    parser = argparse.ArgumentParser(prog="python -m whole_programs", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--show", action="store_true", help="print each program before it runs")
    parser.add_argument("--failures", type=int, default=3, help="stop after so many")
    parser.add_argument("--without", nargs="+", default=(), help="steps, such as threads")
    parser.add_argument("--cut", action="store_true", help="cut graphs every few nodes")
    parser.add_argument("--sharded", action="store_true", help="under SPMD, on four devices")
    options = parser.parse_args()

    if options.sharded:
        os.environ["CPU_NUM_DEVICES"] = "4"
    torch_xla_triton.init()
    if not backend.current().gpus:
        os.environ["XLA_FLAGS"] = f"{QUICK_COMPILING} {os.environ.get('XLA_FLAGS', '')}"
    if options.sharded:
        torch_xla.runtime.use_spmd()
    from support import counter
    from tensors.random_programs import positions_for

    from whole_programs import checking, generating

    faulthandler.enable()
    warnings.simplefilter("ignore")
    gc.freeze()
    failures = 0
    for seed in range(options.first, options.first + options.count):
        # After a crash, the last of these lines names its seed.
        print(f"seed {seed}", flush=True)
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        if options.cut:
            cut_often(seed)
        program = generating.program(seed, options.without, options.sharded)
        if options.show:
            print(checking.listing(program), flush=True)

        def check(lines, seed=seed):
            with positions_for(seed):
                return checking.check(lines)

        if failure := check(program):
            print(f"FAILED: {failure}", flush=True)
            program, failure = checking.shrink(program, failure, check)
            print(f"{checking.listing(program)}\n# {failure}", flush=True)
            if (failures := failures + 1) == options.failures:
                break
    passed = seed + 1 - options.first - failures
    print(f"{passed} passed, {failures} failed, in {time.process_time():.0f} s of CPU")
    if options.sharded:
        print(f"{counter('TritonSplitLaunches')} launches were split")
    return failures > 0


sys.exit(main())
