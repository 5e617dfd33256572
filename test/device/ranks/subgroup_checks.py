"""Groups of some of the ranks, in whose collectives the others take no part."""

import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from rank_data import RANK, SIZE, assert_equal, everyones, own


def subgroups():
    data = everyones(2)
    for members in [(1,), (0, 1)] if SIZE == 2 else [(2,), (1, 3), (0, 2), (2, 3), (0, 1, 3)]:
        group = dist.new_group(members, group_desc="some")
        if RANK in members:
            theirs = data[list(members)]
            dist.all_reduce(tensor := own(data), group=group)
            assert_equal(tensor, theirs.sum(0))
            dist.broadcast(tensor := own(data), members[-1], group=group)
            assert_equal(tensor, theirs[-1])
            assert_equal(functional.all_reduce(own(data), "max", group), theirs.amax(0))
            assert_equal(functional.all_gather_tensor(own(data), 0, group), theirs.flatten())


CHECKS = [subgroups]
