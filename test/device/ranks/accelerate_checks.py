"""accelerate with several ranks, against what it does on CUDA, where it uses DDP."""

import torch
import torch.distributed as dist
from accelerate import Accelerator, utils
from rank_data import RANK, SIZE, assert_equal, everyones, own
from torch.nn.parallel import DistributedDataParallel

ACCELERATOR = Accelerator(gradient_accumulation_steps=2)
LAST = SIZE - 1


def objects():
    assert (ACCELERATOR.process_index, ACCELERATOR.num_processes) == (RANK, SIZE)
    assert ACCELERATOR.local_process_index >= 0
    lists = [[range(rank)] * (rank + 1) for rank in range(SIZE)]
    joined = [each for part in lists for each in part]
    assert utils.gather_object(lists[RANK]) == joined
    assert ACCELERATOR.gather_for_metrics(lists[RANK]) == joined
    assert utils.broadcast_object_list([range(RANK)], LAST) == [range(LAST)]
    ACCELERATOR.wait_for_everyone()


def tensors():
    data = everyones(SIZE)
    assert_equal(ACCELERATOR.gather({"x": own(data)})["x"], data.flatten())
    assert_equal(ACCELERATOR.reduce(own(data), "mean"), data.mean(0))
    (sent,) = utils.broadcast([own(data)], LAST)
    assert sent.is_xla
    assert_equal(sent, data[LAST])
    padded = ACCELERATOR.pad_across_processes(own(data)[: RANK + 1])
    assert_equal(ACCELERATOR.gather(padded), data.tril().flatten())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(RANK)  # The ranks have to be made to agree.
        self.norm = torch.nn.BatchNorm1d(3)
        self.scale, self.of_last, self.unused = map(torch.nn.Parameter, torch.randn(3, 3))

    def forward(self, x):
        y = (self.norm(x) * self.scale).tanh()
        return (y * self.of_last if RANK == LAST else y).square().mean()


def training():
    def batch(step):
        return everyones(3 + RANK, 3, seed=step)[RANK] / 10

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.5, weight_decay=0.1)

    model, reference = Model(), Model()
    model, optimizer = ACCELERATOR.prepare(model, sgd(model))
    for step in range(4):
        with ACCELERATOR.accumulate(model):
            ACCELERATOR.backward(model(batch(step).to("xla")))
            if ACCELERATOR.sync_gradients:
                ACCELERATOR.clip_grad_value_(model.parameters(), 0.02)
            optimizer.step()
            optimizer.zero_grad()

    gloo, optimizer = dist.new_group(backend="gloo"), sgd(reference)
    ddp = DistributedDataParallel(reference, process_group=gloo, find_unused_parameters=True)
    for step in (0, 2):
        with ddp.no_sync():
            (ddp(batch(step)) / 2).backward()
        (ddp(batch(step + 1)) / 2).backward()
        torch.nn.utils.clip_grad_value_(reference.parameters(), 0.02)
        optimizer.step()
        optimizer.zero_grad()
    ddp._sync_buffers()  # As its next forward pass would.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


CHECKS = [objects, tensors, training]
