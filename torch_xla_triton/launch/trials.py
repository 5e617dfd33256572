"""The launches that an autotuner makes to try a config. They never enter the user's graph."""

import threading
from typing import Any

from torch_xla_triton.launch import plan, sites
from torch_xla_triton.launch.buffers import Buffers
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.tables import timing


class Trial:
    """While it is `this_thread.trial`, it takes the launches of the jit function `function`."""

    def __init__(self, function: Any, timed: bool) -> None:
        self.function = function
        self.timed = timed
        self.milliseconds = 0.0

    def run(self, launch: Launch) -> None:
        """A trial that is not timed has done its job once the launch has passed its checks."""
        if not self.timed:
            return
        if launch.kernel.address_sources and (time := timing.milliseconds(launch)) is not None:
            self.milliseconds = time
            return
        buffers = Buffers(launch)
        if buffers.has_written or launch.kernel.access.has_effects:
            timed = sites.constant_plan(launch, plan.Outline.of(launch, buffers))
            results = timed.as_trial()(timed.operands(launch, buffers))
            self.milliseconds = results[-1].cpu().item()


class _ThreadState(threading.local):
    trial: Trial | None = None


this_thread = _ThreadState()
