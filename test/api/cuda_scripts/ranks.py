"""Two ranks of DDP, under torchrun or spawned, against one process on the CPU."""

import os
import sys

import cuda_model
import torch
import torch.distributed as dist


def work(rank, rendezvous):
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", rendezvous, rank=rank, world_size=2, device_id=device)
    assert dist.get_backend() == "nccl"
    inputs, labels = cuda_model.data()
    model = torch.nn.parallel.DistributedDataParallel(cuda_model.make(rank), device_ids=[rank])
    (model(inputs[rank::2]) - labels[rank::2].to(f"cuda:{rank}")).square().mean().backward()
    reference = cuda_model.make("cpu")
    (reference(inputs) - labels).square().mean().backward()
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert cuda_model.is_on_xla(ours)
        torch.testing.assert_close(ours.grad.cpu(), expected.grad)
    total = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(total, group=dist.new_group(backend="nccl"))
    print(f"total {total.item()}\n", end="")
    dist.barrier(device_ids=[rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["LOCAL_RANK"]), None)
    else:
        torch.multiprocessing.spawn(work, (f"file://{sys.argv[1]}",), nprocs=2)
        sys.exit(7)
