"""What has to hold however the ranks were started."""

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from rank_data import RANK, SIZE, START, assert_equal, everyones, own
from torch_xla.runtime import global_ordinal, world_size

from torch_xla_triton.runtime import backend

XLA_REACHES_THE_OTHERS = backend.current().on_gpu and START not in ("tcp, XLA first", "gloo")


def ranks_are_counted():
    assert (global_ordinal(), world_size()) == (RANK, SIZE)


def group_spans_the_ranks():
    data = everyones(3)
    summed, sent = own(data), own(data)
    if START == "gloo":
        with pytest.raises(RuntimeError, match="only a process group of the back end 'xla'"):
            dist.all_reduce(summed)
    if dist.is_initialized():
        group = dist.new_group(backend="xla") if START == "gloo" else None
        dist.all_reduce(summed, group=group)
        dist.broadcast(sent, SIZE - 1, group=group)
        assert_equal(summed, data.sum(0))
        assert_equal(sent, data[-1])


def xla_model_spans_the_ranks_or_raises():
    data = everyones(SIZE, 2)
    weight = torch.nn.Parameter(torch.zeros(SIZE, 2, device="xla"))
    weight.grad = own(data)

    def step():
        xm.optimizer_step(torch.optim.SGD([weight], lr=SIZE))
        return weight.detach()

    def broadcast():
        tensor = own(data) / (RANK == 0)
        xm.collective_broadcast([tensor])
        return tensor

    ring = [[rank, (rank + 1) % SIZE] for rank in range(SIZE)]
    sums = [
        (lambda: xm.all_reduce("sum", own(data)), data.sum(0)),
        (lambda: xm.all_reduce("max", [own(data)])[0], data.amax(0)),
        (lambda: xm.all_gather(own(data)), data.flatten(0, 1)),
        (lambda: torch.tensor(xm.mesh_reduce("ranks", RANK, max)), torch.tensor(SIZE - 1)),
        (broadcast, data[0]),
        (step, -data.sum(0)),
    ]
    others = [
        (lambda: xm.all_gather(own(data), pin_layout=False), data.flatten(0, 1)),
        (lambda: xm.reduce_scatter("sum", own(data), 1.0, 0, SIZE), data.sum(0)[RANK, None]),
        (lambda: xm.all_to_all(own(data), 0, 0, SIZE), data[:, RANK]),
        (lambda: xm.collective_permute(own(data), ring), data[RANK - 1]),
    ]
    has_group = dist.is_initialized() and START != "gloo"
    for number, (call, expected) in enumerate(sums + others):
        if XLA_REACHES_THE_OTHERS or (has_group and number < len(sums)):
            result = call()
            torch_xla.sync()
            torch.testing.assert_close(result.cpu(), expected)
        else:
            with pytest.raises(RuntimeError, match=f"has to span {SIZE} ranks"):
                call()


CHECKS = [ranks_are_counted, group_spans_the_ranks, xla_model_spans_the_ranks_or_raises]
