"""The options of `fully_shard`, against one process on the CPU."""

import ctypes

import psutil
import pytest
import torch
import torch_xla.core.xla_model as xm
from rank_data import SIZE
from sharded_model import (
    Model,
    adamw,
    assert_same_losses,
    losses_of_one_process,
    sequences,
    sharded,
    train,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

from torch_xla_triton.runtime import backend

STEPS = 3
EXPECTED = losses_of_one_process(STEPS)


def compare(model, tolerance=1e-4, **options):
    assert_same_losses(train(model, adamw(model, **options), range(STEPS)), EXPECTED, tolerance)


def weights_kept_after_forward():
    compare(sharded(Model().to("xla"), reshard_after_forward=False), fused=True)


def replicas_of_shards():
    mesh = init_device_mesh("xla", (2, SIZE // 2), mesh_dim_names=("replicas", "shards"))
    compare(sharded(Model(), mesh=mesh), foreach=True)


def mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    compare(sharded(Model(), mp_policy=policy), tolerance=0.03)


def compiled_and_recomputed_blocks():
    model = Model().to("xla")
    model.blocks[0].compile()
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    compare(sharded(model))


def made_on_meta():
    with torch.device("meta"):
        model = sharded(Model())
    model.to_empty(device="xla")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, Model().state_dict(), options=options)
    compare(model)


def inference():
    model, tokens = sharded(Model()), sequences(0)[0]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(model(tokens.to("xla")).cpu(), Model()(tokens))


def gathered_weights_are_freed():
    width, count = 3072, 6
    one_weight = 4 * width**2

    def in_use():
        torch.xla.synchronize()
        if backend.current().on_gpu:
            return xm.get_memory_info()["bytes_used"]
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    layers = [torch.nn.Linear(width, width, bias=False, device="xla") for _ in range(count)]
    model = fully_shard(torch.nn.Sequential(*map(fully_shard, layers)))
    x = torch.randn(2, width).to("xla")
    model(x).sum().backward()  # Compiling takes memory too.
    model.zero_grad()
    before = in_use()
    loss = model(x).sum()
    after_forward = in_use()
    loss.backward()
    model.zero_grad()
    after_backward = in_use()
    for layer in layers:
        layer.unshard()
    added = [(used - before) / one_weight for used in (after_forward, after_backward, in_use())]
    assert max(added[:2]) < 2 and added[2] > count - 2, added


def refusals():
    with pytest.raises(NotImplementedError, match="fully_shard"):
        FullyShardedDataParallel(Model().to("xla"))
    with pytest.raises(RuntimeError, match="fully_shard on XLA needs a process for each device"):
        fully_shard(Model().to("xla"), mesh=init_device_mesh("cpu", (SIZE,)))


CHECKS = [
    weights_kept_after_forward,
    replicas_of_shards,
    mixed_precision,
    compiled_and_recomputed_blocks,
    made_on_meta,
    inference,
    gathered_weights_are_freed,
    refusals,
]
