"""Reads that the host answers by itself give what the device would, and are never stale."""

import random

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from support import assert_equal, downloads, executions, fill, xla

from torch_xla_triton import replay

pytestmark = pytest.mark.usefixtures("clean_graph")


def device_work():
    return executions(), downloads()


def is_packed(ids):
    positions = torch.arange(ids.shape[1], device=ids.device)[None].expand(len(ids), -1)
    steps = torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1)
    return not ((steps != 1).cumsum(-1)[:, -1] == 0).all()


def shifted_count(ids):
    return (F.pad(ids, (0, 1), value=3)[..., 1:].contiguous().view(-1) != 3).sum().item()


QUESTIONS = {
    "count": lambda ids: (ids != 3).sum().item(),
    "shifted count": shifted_count,
    "is padded": lambda ids: not (ids > 0).bool().all(),
    "longest": lambda ids: int((ids > 2).sum(-1, dtype=torch.int32).max()),
    "in range": lambda ids: bool(((ids >= 0) & (ids < 7)).all()),
    "element": lambda ids: ids.t()[2, 1].item(),
    "of a column": lambda ids: ids[:, 5].cumsum(0)[-1].item(),
    "masked": lambda ids: ids.masked_fill(ids == 2, -100).min().item(),
    "chosen": lambda ids: torch.where(ids > 3, ids, -1).sum().item(),
    "is full": lambda ids: torch.equal(ids.clamp(1, 1), torch.ones_like(ids)),
    "is packed": is_packed,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_a_batch_leaves_the_device_alone(name):
    ids = torch.randint(8, (4, 33))
    on_xla, before = xla(ids), device_work()
    assert QUESTIONS[name](on_xla) == QUESTIONS[name](ids)
    assert device_work() == before


@pytest.mark.parametrize("least", [0, 3, 8])
def test_a_mask_that_follows_from_a_batch_selects_without_waiting(least):
    ids, states = torch.randint(8, (4, 9)), torch.randn(9, 4, 3)
    pending, labels, before = xla(states) * 2, xla(ids), device_work()
    chosen, places = pending[labels.t() >= least], torch.where(labels[1] >= least)[0]
    assert device_work() == before
    assert_equal(chosen, (states * 2)[ids.t() >= least])
    assert_equal(places, torch.where(ids[1] >= least)[0])


def test_a_backward_pass_may_ask_whether_its_gradient_is_one():
    answers = []
    loss = xla(torch.randn(5)).requires_grad_().square().sum()
    loss.register_hook(lambda grad: answers.append(torch.equal(grad, xla(1.0))))
    before = device_work()
    loss.backward(retain_graph=True)
    assert device_work() == before
    (loss / 4).backward()
    assert answers == [True, False]


def test_values_stay_known_after_a_sync(limits):
    # From the second length on, the graph is one that keeps changing, and runs on the host.
    limits(compiled_sizes=1)
    for length in (50, 51, 52):
        ids = torch.randint(8, (length,))
        on_xla = xla(ids)
        values = on_xla, on_xla.clone(), on_xla * 3, xla(1)
        torch_xla.sync()
        torch_xla.sync()
        before = device_work()
        assert [value.sum().item() for value in values] == [ids.sum(), ids.sum(), ids.sum() * 3, 1]
        assert device_work() == before


def reduce_alone(x):
    groups = [[replica] for replica in range(torch_xla.device_count())]
    torch_xla._XLAC._xla_all_reduce_inplace("sum", [x], 2.0, groups, True)


def through_dlpack(x):
    torch.from_dlpack(x).add_(5)
    torch_xla.sync()


WRITES = {
    "in place": lambda x: x.mul_(3),
    "unlisted operator": lambda x: x.floor_divide_(2),
    "view": lambda x: x[2:5].fill_(-7),
    "copy": lambda x: x.copy_(torch.arange(8)),
    "out": lambda x: torch.neg(x, out=x),
    "data": lambda x: setattr(x, "data", x // 2),
    "kernel": lambda x: fill[(1,)](x, 3, 4, BLOCK=4),
    "replaced": lambda x: torch_xla._XLAC._replace_xla_tensor(x, x // 2),
    "collective": reduce_alone,
    "shared memory": through_dlpack,
}


@pytest.mark.parametrize("syncs", [False, True], ids=["pending", "synced"])
@pytest.mark.parametrize("is_derived", [False, True], ids=["upload", "derived"])
@pytest.mark.parametrize("name", WRITES)
def test_a_read_follows_a_write(name, is_derived, syncs, on_gpu):
    if name == "shared memory" and on_gpu and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    start = torch.randint(10, 99, (8,))
    x = xla(start - 1) + 1 if is_derived else xla(start)
    WRITES[name](x)
    if syncs:
        torch_xla.sync()
    total, element = x.sum().item(), x[3].item()
    assert (total, element) == (x.cpu().sum(), x.cpu()[3])
    assert total != start.sum()


def test_the_uploaded_tensor_may_change_afterwards():
    ids, limit = torch.randint(1, 8, (20,)), torch.tensor(4)
    expected = (ids < limit).sum().item()
    count = (xla(ids) < limit).sum()
    ids.zero_()
    limit.zero_()
    assert count.item() == expected


def test_a_recorded_step_cannot_branch_on_its_batch():
    with pytest.raises(RuntimeError, match="Unexpected execution"):
        replay(lambda ids: ids + 1 if (ids > 0).all() else ids - 1)(xla([1, 2]))


def test_a_long_chain_is_left_to_the_device():
    count = xla(5)
    for _ in range(200):
        count = count + 2
    before = executions()
    assert count.item() == 405
    assert executions() == before + 1


def test_arithmetic_on_floats_is_left_to_the_device():
    before = executions()
    assert (xla([3, 4]) * 0.5).sum().item() == 3.5
    assert xla(2.75).long().item() == 2
    assert executions() == before + 2


OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: a.long() - b.int(),
    lambda a, b: a * b,
    lambda a, b: a * 77 + 100,
    lambda a, b: 3 - a.short(),
    lambda a, b: -a.int().abs(),
    lambda a, b: a < b,
    lambda a, b: (a >= 2) | ~(b == 1),
    lambda a, b: a.logical_and(b.logical_not()),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: a.flip(1).cumsum(0),
    lambda a, b: a.to(torch.uint8),
    lambda a, b: a.to(torch.int8),
    lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda a, b: torch.stack([a.long(), b.long()]).amax(0),
    lambda a, b: a.t().reshape(3, 5),
    lambda a, b: a.sum(0).repeat(3, 1),
    lambda a, b: a.any(1)[:, None].expand(3, 5),
    lambda a, b: torch.where(a != 0, b, a),
    lambda a, b: a + torch.tensor(9, dtype=torch.int32),
]


@pytest.mark.parametrize("seed", range(12))
def test_the_host_and_the_device_agree(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    dtypes = torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64
    starts = [torch.randint(-200, 200, (3, 5)).to(dtype) for dtype in dtypes]
    pairs = [(start, xla(start)) for start in starts]
    for _ in range(8):
        operator, operands = choose(OPERATORS), [choose(pairs), choose(pairs)]
        pairs.append(tuple(operator(*side) for side in zip(*operands, strict=True)))
    before = device_work()
    assert all(torch.equal(actual, xla(expected)) for expected, actual in pairs)
    assert device_work() == before
    torch_xla.sync()
    for expected, actual in pairs:
        assert_equal(actual, expected)
