"""Trains a model with a kernel on every replica, under torch_xla.launch or torchrun."""

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from integration_kernels import Square
from report import run_checks
from support import affine, assert_close, over
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

import torch_xla_triton

torch_xla_triton.init()

STEPS = 2


def random(seed, *shape):
    # Replicas may be threads, which share the default generator.
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Model(torch.nn.Module):
    def __init__(self, square):
        super().__init__()
        self.square = square
        self.scale = torch.nn.Parameter(random(100, 8))
        self.shift = torch.nn.Parameter(random(101, 8))

    def forward(self, x):
        return self.square(x * self.scale + self.shift)


def train(model, batch_of, step=torch.optim.SGD.step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(STEPS):
        optimizer.zero_grad()
        model(batch_of(index)).mean().backward()
        step(optimizer)
    with torch.no_grad():
        return model(batch_of(0))


def assert_trains_as_one_model(wrap, step=torch.optim.SGD.step):
    def batches(index):
        return random(index, xr.world_size(), 2, 8)

    def step_and_sync(optimizer):
        step(optimizer)
        torch_xla.sync()

    rank, device = xr.global_ordinal(), torch_xla.device()
    model = wrap(Model(Square.apply).to(device))
    result = train(model, lambda index: batches(index)[rank].to(device), step_and_sync)
    torch_xla.sync()  # XLA refuses a graph that mixes FSDP's collectives with DDP's.
    assert_close(result, train(Model(torch.square), batches)[rank], rtol=1e-4, atol=1e-4)


def optimizer_step():
    assert_trains_as_one_model(lambda model: model, xm.optimizer_step)


def ddp():
    assert_trains_as_one_model(
        lambda model: torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    )


def fsdp():
    assert_trains_as_one_model(XlaFullyShardedDataParallel)


def slice_of_an_all_reduced_product():
    world, device = xr.world_size(), torch_xla.device()
    # Small integers, which a GPU multiplies exactly.
    inputs, weight = (3 * random(0, world, 2, 3, 4)).round(), (3 * random(1, 4, 4)).round()
    for reduce, scale in [(dist.all_reduce, 1), (lambda t: xm.all_reduce("sum", [t], 0.5), 0.5)]:
        product = inputs[xr.global_ordinal()].to(device) @ weight.to(device)
        reduce(product)
        out = torch.empty(3, 4, device=device)
        over(affine, out, product[1], out, 2.0, 0.0)
        torch_xla.sync()
        assert_close(out, 2 * scale * (inputs.sum(0) @ weight)[1])


def own_device():
    x = random(xr.global_ordinal(), 8)
    leaf = x.to(torch_xla.device()).requires_grad_()
    Square.apply(leaf).sum().backward()
    assert leaf.grad.device == torch.device("xla", xr.local_ordinal() if has_threads() else 0)
    assert_close(leaf.grad, 2 * x)


def has_threads():
    return xr.addressable_device_count() > 1


def main(index):
    if has_threads():
        with pytest.raises(RuntimeError, match="ranks are threads"):
            xm.all_reduce("sum", torch.ones(2, device=torch_xla.device()))
        with pytest.raises(RuntimeError, match="ranks are threads"):
            dist.init_process_group("xla", init_method="xla://")
        run_checks([own_device], index, world_size=xr.world_size())
        return
    dist.init_process_group("xla", init_method="xla://")
    checks = [own_device, optimizer_step, slice_of_an_all_reduced_product, fsdp, ddp]
    run_checks(checks, index, world_size=xr.world_size())


if __name__ == "__main__":
    torch_xla.launch(main)
