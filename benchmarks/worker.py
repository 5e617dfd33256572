"""Runs one contestant. A benchmark is a generator: it prepares, yields, then yields its results.

Once it is prepared it waits for a line on its input, to be timed alone.
"""

import json
import os
import pkgutil
import sys
from pathlib import Path


def main(benchmark: str, variant: str, scratch: str) -> None:
    # Libraries print, so the original output is kept for messages to the parent.
    # It closes only at the exit: the parent then ends this process, which would cut a traceback.
    with open(os.dup(sys.stdout.fileno()), "w", buffering=1, closefd=False) as parent:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        steps = pkgutil.resolve_name(f"benchmarks.{benchmark}")(variant, Path(scratch))
        next(steps)
        print("ready", file=parent)
        if sys.stdin.readline():
            for results in steps:
                print(json.dumps(results), file=parent)
            print("done", file=parent)


if __name__ == "__main__":
    main(*sys.argv[1:])
