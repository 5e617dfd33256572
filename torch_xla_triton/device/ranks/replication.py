"""accelerate, and so `Trainer`, hangs in a plain process on a machine with several devices.

It declares every device that it sees a replica. Only `torch_xla.launch` starts a thread for each,
so elsewhere the first collective would wait for the others for ever.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch


def only_if_launched(set_replication: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_replication)
    def wrapper(device: torch.device, devices: Sequence[Any]) -> None:
        is_alone = (
            len(devices) > 1
            and "PJRT_LOCAL_PROCESS_RANK" not in os.environ
            and threading.current_thread() is threading.main_thread()
        )
        set_replication(device, [] if is_alone else devices)

    return wrapper
