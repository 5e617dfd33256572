"""Trains with DDP until one rank fails, as FAILURE says. The test looks at how the other ends."""

import os
import signal
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from rank_data import RANK, everyones, own

failing, failure = os.environ["FAILURE"].split(maxsplit=1)
model = torch.nn.Linear(3, 2).to("xla")


def step(ddp, number):
    ddp(own(everyones(4, 3, seed=number))).square().mean().backward()
    assert model.weight.grad.abs().sum().item() > 0
    print(f"step {number} is done", flush=True)


step(torch.nn.parallel.DistributedDataParallel(model), 0)  # So that the rest need not compile.
dist.barrier()
group = dist.new_group(timeout=timedelta(seconds=15))
ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
step(ddp, 1)
dist.barrier()
if int(failing) == RANK:
    if failure == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if failure == "stays away":
        threading.Event().wait()
    raise ValueError("A bad batch.")
step(ddp, 2)
