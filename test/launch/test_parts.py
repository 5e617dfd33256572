"""One device runs each part of a split launch in turn. See Note [Sharded launches]."""

import pytest
import torch
import torch_xla
import triton
import triton.language as tl
from support import assert_equal, xla

from torch_xla_triton.kernel import ptx
from torch_xla_triton.launch.sharded import splits
from torch_xla_triton.launch.sharded.calls import WholeLaunch
from torch_xla_triton.xla import proto
from torch_xla_triton.xla.custom_call import CustomCall

RANGES, ROWS = 4, 8


@triton.jit
def add_ids(x, bias, out, columns: tl.constexpr, axis: tl.constexpr):
    row, lanes = tl.program_id(axis), tl.arange(0, 256)
    places, inside = row * columns + lanes, lanes < columns
    ids = 100 * row + tl.num_programs(axis)
    tl.store(
        out + places, tl.load(x + places, inside) + tl.load(bias + lanes, inside) + ids, inside
    )


def pending_launch(result):
    module = proto.Module.FromString(torch_xla._XLAC._get_xla_tensors_hlo_proto([result]))
    everything = (each for c in module.computations for each in c.instructions)
    [call] = (each for each in everything if each.custom_call_target == "triton_kernel_call")
    return WholeLaunch(CustomCall.from_instruction(call))


@pytest.mark.parametrize(("axis", "columns"), [(0, 256), (2, 3)])
def test_the_parts_give_the_whole(axis, columns):
    x, bias = torch.randint(99, (ROWS, columns)).float(), torch.randint(99, (columns,)).float()
    out = torch.empty(ROWS, columns, device="xla")
    add_ids[(*[1] * axis, ROWS)](xla(x), xla(bias), out, columns, axis)
    launch = pending_launch(out)

    split = splits.best(launch, RANGES)
    assert split == (axis, RANGES, {0, 2})
    shard = launch.arrays[0]._replace(shape=(ROWS // RANGES, columns))
    call, table = launch.part(split, [shard, launch.arrays[1], shard])
    parts = [
        call([xla(rows), xla(bias), xla(table[k])])[0] for k, rows in enumerate(x.chunk(RANGES))
    ]

    expected = x + bias + 100 * torch.arange(ROWS)[:, None] + ROWS
    assert_equal(torch.cat(parts), expected)
    assert_equal(out, expected)


@pytest.mark.parametrize(
    "code",
    [
        ".entry k(.param .u64 a)\n{\n\tcvt.u64.u32 %rd1, %ctaid.x;\n}",
        ".entry k(.param .u64 a)\n{\n\t@%p1 mov.u32 %r1, %ctaid.x;\n}",
        ".entry k(.param .u64 a)\n{\n\tmov.u32 %r1, %clusterid.x;\n}",
        ".func f()\n{\n\tmov.u32 %r1, %nctaid.y;\n}\n.entry k(.param .u64 a)\n{\n}",
    ],
)
def test_a_use_of_the_grid_that_cannot_be_rewritten(code):
    with pytest.raises(NotImplementedError):
        ptx.run_part_of_grid(code)
