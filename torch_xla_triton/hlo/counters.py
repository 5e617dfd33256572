"""Counters in torch_xla's metrics report.

torch_xla leaks a little memory on each increment, so counts gather here until someone reads them.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch_xla_triton.hlo import xlac

_unreported: defaultdict[str, int] = defaultdict(int)
_lock = threading.Lock()


def add(name: str) -> None:
    with _lock:
        _unreported[name] += 1


def report_first(read_metrics: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read_metrics)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            while _unreported:
                xlac.increment_counter(*_unreported.popitem())
        return read_metrics(*args, **kwargs)

    return wrapper
