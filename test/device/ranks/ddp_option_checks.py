"""The rarer options of DDP, and what is built on it."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch_xla
from ddp_checks import GLOO, STEPS, Model, batch, compare, compare_views
from rank_data import RANK
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


def static_graph():
    compare(static_graph=True)
    compare_views(static_graph=True, set_to_none=False)


def small_buckets():
    compare(bucket_cap_mb=1e-5, set_to_none=False)


def own_buffers():
    compare(broadcast_buffers=False, init_sync=False)


def skipped_buckets():
    def run(ddp, step, device):
        ddp(batch(step, device), use_extra=False).backward()

    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    compare(run=run, bucket_cap_mb=1e-5, **options)


def hooks():
    def with_hook(hook, make_state=lambda group: group):
        return lambda ddp, _: ddp.register_comm_hook(make_state(ddp.process_group), hook)

    def power_state(group):
        return powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.5)

    compare_views(with_hook(default_hooks.allreduce_hook))
    compare(with_hook(default_hooks.fp16_compress_hook), tolerance=5e-3)
    compare_views(with_hook(default_hooks.fp16_compress_hook), tolerance=5e-3)
    compare(lambda ddp, _: ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE))
    # Where there is a GPU, this hook asks CUDA to wait for the reference's device too.
    wait = torch.cuda.synchronize
    with mock.patch("torch.cuda.synchronize", lambda device: device.type == "cpu" or wait(device)):
        compare(with_hook(powerSGD_hook.powerSGD_hook, power_state), tolerance=5e-3)


def uneven_inputs():
    compare(steps=STEPS - 1 + RANK, context=lambda ddp: ddp.join())
    compare_views(
        steps=STEPS - 1 + RANK,
        context=lambda ddp: ddp.join(divide_by_initial_world_size=False),
        find_unused_parameters=True,
    )


def compiled():
    def outside(ddp, device):
        return torch.compile(ddp) if device == "xla" else ddp

    def inside(ddp, device):
        if device == "xla":
            ddp.module.compile()

    # Dynamo then splits the graph at each bucket.
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 8):
        compare_views(outside, bucket_cap_mb=1e-5)
    torch.compiler.reset()
    compare(inside)


def checkpointed():
    def prepare(ddp, _):
        forward = ddp.module.forward
        ddp.module.forward = lambda x: checkpoint(forward, x, use_reentrant=False)

    compare_views(prepare)


def sharded_optimizer():
    results = []
    for device, group in [("xla", None), ("cpu", GLOO)]:
        ddp = DistributedDataParallel(Model().to(device), process_group=group)
        optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, group, lr=0.1)
        for step in range(STEPS):
            optimizer.zero_grad()
            ddp(batch(step, device)).backward()
            optimizer.step()
            torch_xla.sync()
        results.append(copy.deepcopy(ddp.state_dict()))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-3)


CHECKS = [
    static_graph,
    small_buckets,
    own_buffers,
    skipped_buckets,
    hooks,
    uneven_inputs,
    compiled,
    checkpointed,
    sharded_optimizer,
]
