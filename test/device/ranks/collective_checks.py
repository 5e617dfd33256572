"""The calls of `torch.distributed`, and its functional collectives."""

import functools
import operator
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_xla
from rank_data import RANK, SIZE, assert_equal, everyones, own
from torch.distributed import ReduceOp

LAST = SIZE - 1


def empty(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, device="xla").to(dtype)


def reductions():
    data, integers = everyones(2, 3), everyones(5, dtype=torch.int32)
    flags, pairs = everyones(8) > 6, torch.view_as_complex(everyones(3, 2))
    weighted = sum((rank + 0.5) * data[rank] for rank in range(SIZE))
    for operation, values, expected in [
        (ReduceOp.SUM, data, data.sum(0)),
        (ReduceOp.AVG, data * SIZE, data.sum(0)),
        (ReduceOp.PRODUCT, data, data.prod(0)),
        (ReduceOp.MIN, data, data.amin(0)),
        (ReduceOp.MAX, data.bfloat16(), data.amax(0).bfloat16()),
        (ReduceOp.SUM, integers.long() << 40, integers.sum(0) << 40),
        (ReduceOp.SUM, integers.short(), integers.sum(0).short()),
        (ReduceOp.BXOR, integers, functools.reduce(operator.xor, integers)),
        (ReduceOp.BAND, integers, functools.reduce(operator.and_, integers)),
        (ReduceOp.BOR, integers, functools.reduce(operator.or_, integers)),
        (ReduceOp.AVG, integers, (integers.sum(0) // SIZE).int()),
        (dist._make_nccl_premul_sum(RANK + 0.5), data, weighted),
        (dist._make_nccl_premul_sum(torch.tensor([RANK + 0.5], device="xla")), data, weighted),
        (ReduceOp.SUM, flags, flags.any(0)),
        (ReduceOp.PRODUCT, flags, flags.all(0)),
        (ReduceOp.SUM, pairs, pairs.sum(0)),
        (ReduceOp.SUM, data[:, 0, 0], data.sum(0)[0, 0]),
        (ReduceOp.SUM, data[:, :0], data[0, :0]),
    ]:
        dist.all_reduce(tensor := own(values), operation)
        assert_equal(tensor, expected)
    dist.reduce(tensor := own(data), LAST)
    assert_equal(tensor, data.sum(0) if RANK == LAST else data[RANK])
    with pytest.raises(ValueError, match=r"ReduceOp\.BOR for torch\.float32"):
        dist.all_reduce(tensor, ReduceOp.BOR)


def aliases_and_constants():
    data = everyones(2, 3)
    tensor = own(data)
    row, copy = tensor[1], tensor.clone()
    torch_xla.sync()
    dist.all_reduce(tensor, async_op=True).wait()
    assert_equal(row, data.sum(0)[1])
    dist.all_reduce(copy[0])
    assert_equal(copy, torch.stack([data.sum(0)[0], data[RANK, 1]]))
    # XLA takes a constant to be the same on every rank, and the host knows small integers.
    for dtype in (torch.float32, torch.int64):
        dist.all_reduce(constant := torch.full((), RANK + 1, dtype=dtype, device="xla"))
        assert constant.item() == SIZE * (SIZE + 1) // 2


def ranks_that_read_differently():
    first, second = everyones(4, seed=1), everyones(4, seed=2)
    dist.all_reduce(logged := own(first))
    if RANK == 0:
        assert_equal(logged * 2, first.sum(0) * 2)
        assert_equal(logged + 1, first.sum(0) + 1)
    del logged
    dist.all_reduce(tensor := own(second))
    assert_equal(tensor, second.sum(0))


def values_are_moved_exactly():
    special = everyones(4)
    special[:, 0], special[0, 1], special[:, 2] = -torch.inf, torch.nan, -0.0
    for data in (special, everyones(3) > 6, everyones(dtype=torch.float64) / 3):
        dist.broadcast(tensor := own(data), LAST)
        outputs = [torch.empty_like(tensor) for _ in range(SIZE)]
        dist.all_gather(outputs, own(data))
        assert_equal(tensor, data[LAST])
        assert_equal(torch.stack(outputs), data)
        assert torch.equal(tensor.cpu().signbit(), data[LAST].signbit())


def gathers_and_scatters():
    data = everyones(SIZE, 2)
    dist.all_gather_into_tensor(joined := empty(SIZE * SIZE, 2), own(data))
    assert_equal(joined, data.flatten(0, 1))
    dist.gather(own(data), list(joined.split(SIZE)) if RANK == LAST else None, LAST)
    assert_equal(joined, data.flatten(0, 1))
    dist.scatter(part := empty(2), list(own(data)) if RANK == LAST else None, LAST)
    assert_equal(part, data[LAST, RANK])
    dist.reduce_scatter(part, list(own(data)))
    assert_equal(part, data.sum(0)[RANK])
    dist.reduce_scatter_tensor(part, own(data), ReduceOp.MAX)
    assert_equal(part, data.amax(0)[RANK])
    dist.reduce_scatter_tensor(part, own(data), dist._make_nccl_premul_sum(0.25))
    assert_equal(part, data.sum(0)[RANK] / 4)
    dist.all_to_all_single(swapped := empty(SIZE, 2), own(data))
    assert_equal(swapped, data[:, RANK])
    with pytest.raises(ValueError, match=r"output is torch.float32 of shape \[2\]"):
        dist.all_gather_into_tensor(part, own(data))


def uneven_parts():
    data = everyones(SIZE, SIZE)
    dist.all_gather(outputs := [empty(rank + 1) for rank in range(SIZE)], own(data)[0, : RANK + 1])
    assert_equal(torch.cat(outputs), torch.cat([data[r, 0, : r + 1] for r in range(SIZE)]))
    # Rank r gets r elements from each.
    parts = [row[:rank] for rank, row in enumerate(own(data))]
    dist.all_to_all(outputs := [empty(RANK) for _ in range(SIZE)], parts)
    assert_equal(torch.stack(outputs), data[:, RANK, :RANK])
    joined = empty(SIZE * RANK)
    dist.all_to_all_single(joined, torch.cat(parts), [RANK] * SIZE, list(range(SIZE)))
    assert_equal(joined, data[:, RANK, :RANK].flatten())


def sends_and_receives():
    data, received = everyones(3), empty(3)
    operations = [
        dist.P2POp(dist.irecv, received, (RANK - 1) % SIZE),
        dist.P2POp(dist.isend, own(data), (RANK + 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert_equal(received, data[RANK - 1])
    if RANK == 0:
        dist.send(own(data) * 2, LAST)
    elif RANK == LAST:
        assert dist.recv(received) == 0
        assert_equal(received, data[0] * 2)


def objects_and_barriers():
    dist.all_gather_object(names := [None] * SIZE, f"rank {RANK}" * RANK)
    assert names == [f"rank {rank}" * rank for rank in range(SIZE)]
    dist.gather_object({RANK}, sets := [None] * SIZE if RANK == LAST else None, LAST)
    assert RANK != LAST or sets == [{rank} for rank in range(SIZE)]
    dist.scatter_object_list(name := [None], names, LAST)
    assert name == [names[RANK]]
    dist.broadcast_object_list(objects := [RANK, own(everyones(2))], LAST)
    assert objects[0] == LAST and objects[1].is_xla
    assert_equal(objects[1], everyones(2)[LAST])
    if RANK == 0:
        dist.send_object_list(names, LAST)
    elif RANK == LAST:
        assert dist.recv_object_list(received := [None] * SIZE, 0) == 0 and received == names
    marks = Path(os.environ["REPORTS"])
    if RANK == LAST:
        everyones(5, 7, 3).to("xla").cumsum(1).cpu()  # So that it comes last.
    (marks / f"{RANK}.arrived").touch()
    dist.barrier()
    assert len(list(marks.glob("*.arrived"))) == SIZE


def functional_collectives():
    data, world = everyones(SIZE, 2), dist.group.WORLD
    assert_equal(functional.all_reduce(own(data), "sum", world) + 1, data.sum(0) + 1)
    assert_equal(functional.broadcast(own(data), LAST, world), data[LAST])
    assert_equal(functional.all_gather_tensor(own(data), 1, world), torch.cat(list(data), 1))
    assert_equal(functional.reduce_scatter_tensor(own(data), "sum", 0, world)[0], data.sum(0)[RANK])
    assert_equal(functional.all_to_all_single(own(data), None, None, world), data[:, RANK])
    assert_equal(functional.all_reduce_coalesced([own(data)] * 2, "min", world)[1], data.amin(0))


def compiled_collectives():
    @torch.compile(fullgraph=True)
    def function(tensor):
        dist.all_reduce(doubled := tensor * 2)
        return functional.all_gather_tensor(tensor + doubled, 0, dist.group.WORLD)

    for seed in range(2):
        data = everyones(3, seed=seed)
        assert_equal(function(own(data)), (data + 2 * data.sum(0)).flatten())


def other_back_ends_refuse():
    group, tensor = dist.new_group(backend="gloo"), own(everyones(SIZE))
    for call in [
        lambda: dist.all_reduce(tensor, group=group),
        lambda: dist.broadcast(tensor, 0, group=group),
        lambda: dist.all_gather_into_tensor(empty(SIZE * SIZE), tensor, group=group),
        lambda: dist.isend(tensor, (RANK + 1) % SIZE, group=group),
        lambda: functional.all_reduce(tensor, "sum", group),
    ]:
        with pytest.raises(RuntimeError, match="only a process group of the back end 'xla'"):
            call()


CHECKS = [
    reductions,
    aliases_and_constants,
    ranks_that_read_differently,
    values_are_moved_exactly,
    gathers_and_scatters,
    uneven_parts,
    sends_and_receives,
    objects_and_barriers,
    functional_collectives,
    compiled_collectives,
    other_back_ends_refuse,
]
