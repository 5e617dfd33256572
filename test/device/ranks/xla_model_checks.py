"""The lazy collectives of `xla_model`, and libraries that use them, where XLA reaches the ranks."""

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from accelerate import Accelerator
from ddp_checks import Model, batch
from rank_data import RANK, SIZE, assert_equal, everyones, own

import torch_xla_triton


def views_of_a_result():
    data = everyones(2, 3)
    row = (tensor := own(data))[1]
    torch_xla.sync()
    xm.all_reduce("sum", [tensor])
    torch_xla.sync()
    assert_equal(row, data.sum(0)[1])


def infinity_stays_in_its_collective():
    data = everyones(SIZE)
    infinite = xm.all_gather(own(data) / 0, pin_layout=False)
    scattered = xm.reduce_scatter("sum", own(data) / 0, 1.0, 0, SIZE, pin_layout=False)
    finite = xm.all_gather(own(data), pin_layout=False)
    torch_xla.sync()
    assert infinite.isinf().all() and scattered.isinf().all()
    assert_equal(finite, data.flatten())


def one_rank_reads_before_the_sync():
    for seed in range(3):
        data = everyones(4, seed=seed)
        total = xm.all_reduce("sum", own(data))
        if RANK == 0:
            assert (total * 2).sum().item() == 2 * data.sum()
        torch_xla.sync()
        assert_equal(total, data.sum(0))


def replayed_collectives():
    @torch_xla_triton.replay
    def step(tensor):
        dist.all_reduce(total := tensor * 2)
        dist.broadcast(sent := tensor + 1, 0)
        return total + sent

    for seed in range(4):
        data = everyones(4, seed=seed)
        assert_equal(step(own(data)), 2 * data.sum(0) + data[0] + 1)


def accelerate():
    accelerator = Accelerator()
    assert (accelerator.process_index, accelerator.num_processes) == (RANK, SIZE)
    data = everyones(3)
    assert_equal(accelerator.gather(own(data)), data.flatten())
    model, reference = Model(), Model()
    for tensor in reference.state_dict().values():
        dist.broadcast(tensor, 0)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    accelerator.backward(model(batch(0, "xla")))
    optimizer.step()
    torch_xla.sync()
    reference(batch(0, "cpu")).backward()
    dist.all_reduce(reference.shift.grad)
    torch.testing.assert_close(model.shift.cpu(), reference.shift - reference.shift.grad / SIZE)


CHECKS = [
    views_of_a_result,
    infinity_stays_in_its_collective,
    one_rank_reads_before_the_sync,
    replayed_collectives,
    accelerate,
]
