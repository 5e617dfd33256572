"""A small language model, trained by ranks with `fully_shard`, and by one process on the CPU."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_data import RANK, SIZE
from torch import nn
from torch.distributed.fsdp import fully_shard

# No number of ranks divides these. Of four ranks, one has no part of a block's gate.
VOCABULARY, WIDTH, GATES = 11, 7, 3
SEQUENCES = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.down = nn.Linear(WIDTH, GATES), nn.Linear(GATES, WIDTH)

    def forward(self, x):
        return x + self.down(self.gate(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens[:-1])))
        return F.cross_entropy(logits.float(), tokens[1:])


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.05, **options)


def sequences(step):
    """They differ in length, so no two ranks have the same graphs."""
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(VOCABULARY, (5 + n,), generator=generator) for n in range(SEQUENCES)]


def train(model, optimizer, steps):
    """The mean loss of each step. On XLA, a rank takes its share of the sequences."""
    device, losses = model.head.weight.device, []
    for step in steps:
        batch = sequences(step) if device.type == "cpu" else sequences(step)[RANK::SIZE]
        total = 0
        for tokens in batch:
            loss = model(tokens.to(device)) / len(batch)
            loss.backward()
            total = total + loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device.type != "cpu":
            dist.all_reduce(total, dist.ReduceOp.AVG)
        losses.append(total.item())
    return losses


def losses_of_one_process(steps):
    model = Model()
    return train(model, adamw(model), range(steps))


def assert_same_losses(losses, expected, tolerance=1e-4):
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=0)
