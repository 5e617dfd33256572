"""`DTensor` and tensor parallelism, against whole tensors on the CPU."""

import copy
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla.runtime as xr
from rank_data import RANK, SIZE, assert_equal, everyones, own
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    randn,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

MESH = init_device_mesh("xla", (SIZE,))


def placements():
    data = everyones(2 * SIZE, 5)
    for first, second in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
        tensor = distribute_tensor(own(data), MESH, [first])
        assert_equal(tensor.redistribute(MESH, [second]).full_tensor(), data[0])
    last = distribute_tensor(own(data), MESH, [Shard(0)], src_data_rank=SIZE - 1)
    assert_equal(last.to_local(), data[-1].chunk(SIZE)[RANK])
    terms = DTensor.from_local(own(data), MESH, [Partial()])
    assert_equal(terms.redistribute(MESH, [Shard(1)]).full_tensor(), data.sum(0))
    assert not xr.is_spmd() and MESH.device_type == "xla"


def views_and_writes():
    def program(tensor):
        column = tensor.t()[1]
        tensor.mul_(2)
        column.add_(1)
        tensor[:, 2:].neg_()
        return tensor, column, tensor.view(-1), tensor.sum(0), tensor.max()

    data = everyones(2 * SIZE, 4)[0]
    results = program(distribute_tensor(data.to("xla"), MESH, [Shard(0)]))
    for result, expected in zip(results, program(data), strict=True):
        assert_equal(result.full_tensor(), expected)


def gradients():
    def program(tensor, two):
        scaled = torch.where(tensor > 3, tensor * two, 0.5).clamp(max=15)
        F.layer_norm(scaled, [4]).softmax(0).square().sum().backward()
        return scaled, tensor.grad

    data, two = everyones(2 * SIZE, 4)[0], torch.tensor(2.0)
    results = program(distribute_tensor(data, MESH, [Shard(0)]).requires_grad_(), two.to("xla"))
    for result, expected in zip(results, program(data.requires_grad_(), two), strict=True):
        torch.testing.assert_close(result.full_tensor().cpu(), expected)


def mean_loss():
    scores, targets = everyones(2 * SIZE, 4)[0] / 5, everyones(2 * SIZE)[0].long() % 4
    shards = [distribute_tensor(tensor, MESH, [Shard(0)]) for tensor in (scores, targets)]
    F.cross_entropy(shards[0].requires_grad_(), shards[1]).full_tensor().backward()
    F.cross_entropy(scores.requires_grad_(), targets).backward()
    torch.testing.assert_close(shards[0].grad.full_tensor().cpu(), scores.grad)


def random_numbers():
    def of_each_rank(tensor):
        dist.all_gather(parts := [torch.empty(64) for _ in range(SIZE)], tensor.to_local().cpu())
        return {tuple(part.tolist()) for part in parts}

    torch.manual_seed(RANK)  # DTensor's first draw gives every rank the state of rank 0.
    copies = randn(64, device_mesh=MESH, placements=[Replicate()])
    assert len(of_each_rank(copies)) == 1
    shards = randn(64 * SIZE, device_mesh=MESH, placements=[Shard(0)])
    torch.manual_seed(3)
    first, second = of_each_rank(shards.uniform_()), of_each_rank(shards.uniform_())
    assert len(first | second) == 2 * SIZE
    torch.manual_seed(3)
    assert of_each_rank(shards.uniform_()) == first


def tensor_parallelism():
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference).to("xla"), MESH, plan)
    assert model[0].weight.to_local().shape == (8 // SIZE, 6)
    for each, device in [(model, "xla"), (reference, "cpu")]:
        optimizer = torch.optim.SGD(each.parameters(), 0.5, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            each(everyones(5, 6, seed=step)[0].to(device) / 10).square().mean().backward()
            optimizer.step()
    for weight, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(weight.full_tensor().cpu(), expected)


def replicated_module():
    torch.manual_seed(RANK)
    layer = distribute_module(torch.nn.Linear(3, 2).to("xla"), MESH)
    torch.manual_seed(0)
    assert_equal(layer.weight.to_local(), torch.nn.Linear(3, 2).weight)


CHECKS = [
    placements,
    views_and_writes,
    gradients,
    mean_loss,
    random_numbers,
    tensor_parallelism,
    replicated_module,
]
