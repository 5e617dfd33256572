"""A kernel that loads its grid, and is launched with a larger one."""

import pytest
import torch
import triton
import triton.language as tl
from support import assert_equal, xla

from torch_xla_triton.kernel.compiled import GRID, Kernel
from torch_xla_triton.kernel.parameters import Address
from torch_xla_triton.launch import device, plan
from torch_xla_triton.launch.buffers import Buffer, Placement, Role
from torch_xla_triton.xla.arrays import Array

needs_clusters = pytest.mark.skipif(device.gpu().capability < 90, reason="needs clusters")


@triton.jit
def number_programs(out, step):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.atomic_add(out + place, step * place + tl.num_programs(2))


def kernel_of(function, **options):
    out = xla([0], torch.int32)
    return Kernel.of(function.warmup(out, 7, grid=(1,), **options))


@pytest.mark.parametrize("grid", [(2, 3, 2), (4, 4, 3), (1, 1, 1), (3, 0, 2)])
def test_only_the_true_grid_runs(grid):
    kernel = kernel_of(number_programs)
    placement = Placement((Buffer(Array((48,), torch.int32), Role.UPDATED),), (Address(0, 0),))
    binary = kernel.binary(frozenset([GRID, kernel.scalars[0].path]))
    built = plan.build(binary, plan.Outline((4, 4, 3), placement, ()), [0])
    out = torch.zeros(48, dtype=torch.int32, device="xla")

    [result] = built.call([out, plan.scalar_operand([5, *grid], out.device)])

    places = torch.arange(48)
    assert_equal(result, (5 * places + grid[2]) * (places < grid[0] * grid[1] * grid[2]))


@pytest.mark.parametrize(
    "options",
    [{"launch_cooperative_grid": True}, pytest.param({"num_ctas": 2}, marks=needs_clusters)],
)
def test_programs_that_run_together_need_their_real_grid(options):
    with pytest.raises(NotImplementedError, match="run together"):
        kernel_of(number_programs, **options).binary(frozenset([GRID]))
