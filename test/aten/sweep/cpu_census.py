"""Lists the operators of PyTorch's `op_db` that make a trip to the CPU, forward or backward.

    python test/aten/sweep/cpu_census.py --samples 4 'special.*' median

Tracing shows a trip, so little is compiled.
"""

import argparse
import fnmatch
import warnings

import torch_xla_triton  # isort: skip

import known_differences
import operator_calls
import torch
from operator_outcomes import outcome
from torch_xla.debug import metrics


def trips_of(operator, dtypes, count):
    """The names of ATen's operators, in the first of `dtypes` that has samples."""
    found = (operator_calls.samples(operator, getattr(torch, each), count, 0) for each in dtypes)
    metrics.clear_counters()
    for call in next(filter(None, found), []):
        outcome(call, "xla")
    return {name.removeprefix("aten::").split(".")[0] for name in metrics.executed_fallback_ops()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the operators' names")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "complex64"])
    parser.add_argument("--samples", type=int, default=4)
    options = parser.parse_args()
    torch_xla_triton.init()
    warnings.simplefilter("ignore")
    for name, operator in operator_calls.OPERATORS.items():
        is_chosen = any(fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns)
        if not is_chosen or known_differences.is_left_out(name):
            continue
        if trips := trips_of(operator, options.dtypes, options.samples):
            print(f"{name}:", *sorted(trips), flush=True)


if __name__ == "__main__":
    main()
