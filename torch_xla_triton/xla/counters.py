"""Counters in torch_xla's metrics report.

torch_xla leaks a little memory on each increment, so counts are kept here until they are read.
"""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import xlac

# `next` on an itertools.count is atomic, so counting takes no lock. It is also the only way to read
# one, so each read adds 1, which `_accounted_for` includes.
_steps: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_accounted_for: defaultdict[str, int] = defaultdict(int)
_lock = threading.Lock()
_READERS = (
    *("_xla_counter_names", "_xla_counter_value", "_clear_xla_counters"),
    *("_xla_metrics_report", "_short_xla_metrics_report"),
)


def add(name: str) -> None:
    adder(name)()


def adder(name: str) -> Callable[[], object]:
    return _steps[name].__next__


def downloads() -> int:
    """How often torch_xla has read from a device."""
    return (xlac.BINDINGS._xla_metric_data("TransferFromDeviceTime") or [0])[0]


@patch(xlac.BINDINGS, *_READERS)
def report_first(read_metrics: Function) -> Function:
    """Our counts reach torch_xla only when they are read, since each increment leaks memory."""

    @functools.wraps(read_metrics)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            for name in list(_steps):
                steps = next(_steps[name])
                if steps > _accounted_for[name]:
                    xlac.increment_counter(name, steps - _accounted_for[name])
                _accounted_for[name] = steps + 1
        return read_metrics(*args, **kwargs)

    return wrapper
