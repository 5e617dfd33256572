"""A line on the terminal that says what is being compiled, while that takes long."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

# In seconds. Most compilations end before the line appears.
_DELAY, _INTERVAL = 2.0, 1.0
_ERASE = "\r\x1b[K"


def _is_watched() -> bool:
    """Of several ranks on one terminal, only the first writes."""
    try:
        is_terminal = sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None, or closed.
        return False
    is_first = os.environ.get("LOCAL_RANK", "0").strip() == "0"
    return is_terminal and is_first and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def showing(what: str) -> Iterator[None]:
    if not _is_watched():
        yield
        return
    done = threading.Event()
    writer = threading.Thread(target=_write_until, args=(done, what), daemon=True)
    # No thread can start once the program is exiting.
    with contextlib.suppress(RuntimeError):
        writer.start()
    try:
        yield
    finally:
        done.set()
        if writer.is_alive():
            writer.join()


def _write_until(done: threading.Event, what: str) -> None:
    start = time.monotonic()
    if done.wait(_DELAY):
        return
    with contextlib.suppress(OSError, ValueError):
        while not done.is_set():
            # A line that wraps could not be erased.
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            line = f"[{time.monotonic() - start:.0f} s] {what}"[: width - 1]
            print(_ERASE + line, end="", file=sys.stderr, flush=True)
            done.wait(_INTERVAL)
        print(_ERASE, end="", file=sys.stderr, flush=True)
