"""Lets ranks end at different times.

XLA's coordinator lives in rank 0, and torch_xla never shuts it down. So it takes a rank that has
finished for dead, and the others take the end of rank 0 for a crash. Either aborts all that remain.
"""

import atexit
import contextlib
import os
import socket
import sys
import time

from torch_xla_triton.runtime import options, threads

_DEFAULT_PORT = 8547
_SECONDS_UNTIL_DEAD = 30 * 24 * 3600
# Short, since rank 0 may be leaving after a failure while the others wait in a collective.
_SECONDS_TO_STAY = 30


def prepare(rank: int) -> None:
    """Called just before torch_xla starts the coordinator."""
    os.environ.setdefault("DIST_SERVICE_HEARTBEAT_INTERVAL_IN_SEC", str(_SECONDS_UNTIL_DEAD))
    if rank == 0:
        atexit.register(_leave_last, options.integer("XLA_COORDINATOR_PORT", _DEFAULT_PORT))


def _leave_last(port: int) -> None:
    if hasattr(sys, "last_value") or threads.is_forked():
        return  # After an uncaught exception, the others should stop too.
    deadline = time.monotonic() + _SECONDS_TO_STAY
    # One connection is this rank's own.
    while _connections_to(port) > 1 and time.monotonic() < deadline:
        time.sleep(0.05)


def _connections_to(port: int) -> int:
    count = 0
    for name in os.listdir("/proc/self/fd"):
        # Raises for what is no socket, is not connected, or has been closed since.
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as copy:
                    is_ip = copy.family in (socket.AF_INET, socket.AF_INET6)
                    count += is_ip and copy.getsockname()[1] == port and bool(copy.getpeername())
    return count
