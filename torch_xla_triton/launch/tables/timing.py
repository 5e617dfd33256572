"""Times a launch that has tables for an autotuner. See Note [Tables of pointers]."""

from dataclasses import replace

import torch

from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.launch import sites, tables
from torch_xla_triton.launch.benchmarking import read_clock
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.tables import relocation
from torch_xla_triton.launch.tables.contents import Contents
from torch_xla_triton.xla import xlac
from torch_xla_triton.xla.arrays import Array

_RUNS = 5
_TWO_TIMES = Array((2,), torch.int64)


def milliseconds(launch: Launch) -> float | None:
    """None if it is an ordinary launch. The results are dropped, so no tensor changes."""
    if torch._guards.TracingContext.try_get():
        raise tables.NeedsValues(launch)  # The tuner has made its tables up.
    contents = Contents(launch)
    if not contents.tables:
        return None
    relocated = relocation.Relocation(launch, contents)
    plan = sites.constant_plan(launch, relocated.outline)
    whole = replace(plan.call, results=(*plan.call.results, _TWO_TIMES))
    arrays = *whole.operands, *whole.results
    clock = relocation.own_kernel(read_clock, launch.kernel.compiled.metadata.target, "*i64")
    times = len(arrays) - 1
    start, end = (
        relocation.own_step(clock, 1, arrays, times, [Address(times, offset)]) for offset in (0, 8)
    )
    *preparation, kernel = relocated.steps(plan)
    call = relocation.as_batch(whole, [*preparation, start, kernel, end])

    operands = plan.operands(launch, relocated.buffers)
    xlac.compute(operands)
    return min(call(operands)[-1].cpu().diff().item() for _ in range(_RUNS)) / 1e6
