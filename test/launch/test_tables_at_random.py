"""Random programs that mix launches through tables with copies, writes, reads and syncs."""

import random

import pytest
import torch
import torch_xla
from support import assert_equal, xla
from table_kernels import accumulate, table_of


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 150))]
)
def test_against_the_cpu(seed):
    chance = random.Random(seed)
    # Each is a tensor on the CPU, and the same on XLA. Whole numbers keep the sums exact.
    pairs = [(each, xla(each)) for each in torch.randint(1, 9, (3, 2, 4)).float()]
    kept = []

    def place():
        """Four elements in a row in memory."""
        (cpu, device), start = chance.choice(pairs), chance.randrange(5)
        flat = [each.as_strided((8,), (1,), each.storage_offset()) for each in (cpu, device)]
        return flat[0][start : start + 4], device.data_ptr() + 4 * start, device

    def table():
        (cpu, address, device), unused = place(), table_of([chance.choice(pairs)[1]])
        if chance.random() < 0.5:
            return cpu, xla([address]), device
        return cpu, torch.cat([unused, xla([address])])[1:], device

    for _ in range(30):
        index, kind = chance.randrange(len(pairs)), chance.randrange(9)
        if kind == 0:
            pairs.append(tuple(each.clone() for each in pairs[index]))
        elif kind == 1:
            pairs.append(tuple(each.t() + 1 for each in pairs[index]))
        elif kind == 2:
            for each in pairs[index]:
                each[1].sub_(3)
        elif kind == 3:
            torch_xla.sync()
        elif kind == 4:
            assert_equal(*pairs[index][::-1])
        elif kind == 5 and len(pairs) > 2:
            del pairs[index]
        else:
            kept += [table(), table()]
            (target, targets, _), (source, sources, _) = chance.sample(kept, 2)
            accumulate[(1,)](targets, sources, -1.0, N=4)
            target -= source.clone()
    for cpu, device in pairs:
        assert_equal(device, cpu)
