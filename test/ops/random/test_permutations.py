"""A pending `randperm` has one value, however it is read."""

import torch
from support import assert_equal, copy


def test_reads_and_launches_agree_and_follow_the_seed():
    order = torch.randperm(16, device="xla")
    out = torch.empty_like(order)
    copy[(1,)](order, out, 16, BLOCK=16)
    first, copied = order[0].item(), out.tolist()
    assert order.tolist() == copied and copied[0] == first
    assert sorted(copied) == list(range(16)) != copied
    torch.manual_seed(0)
    assert_equal(torch.randperm(16, device="xla", dtype=torch.int32), torch.tensor(copied).int())
    assert torch.randperm(0, device="xla").tolist() == []
