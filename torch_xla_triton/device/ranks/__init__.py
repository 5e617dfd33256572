"""Collectives between processes.

Note [Ranks]

A collective spans all its ranks, or raises. torch_xla 2.9 breaks that in two ways.

It believes that it is alone unless one of its own launchers says otherwise. world.py has it count
the ranks however they were started, and `xla_model`'s collectives never leave any of them out.

Its collectives are lazy, so one runs whenever a rank reads what depends on it: twice, never, or
fused with whatever that rank traced around it. Ranks that differ at all then pair the wrong
collectives. That is the contract of `xla_model`, but not of `torch.distributed`, whose "xla" back
end is therefore replaced:

- group.py and functional.py take PyTorch's calls.
- exchange.py turns each into one of four collectives on flat tensors.
- transports.py runs those when they are called: as an XLA program of their own, or through Gloo.

dtensor.py, fully_shard.py and ddp.py adapt what PyTorch builds on those calls.
"""
