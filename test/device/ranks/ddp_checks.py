"""DDP on XLA tensors, against the same training on CPU tensors over Gloo."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch_xla
from rank_data import RANK, everyones
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

STEPS = 3
GLOO = dist.new_group(backend="gloo")


class Model(torch.nn.Module):
    """It has no matrix product, which a GPU may round otherwise."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(RANK)  # DDP has to make the ranks agree.
        self.scale = torch.nn.Parameter(torch.randn(4, 3, generator=generator).t())
        self.shift = torch.nn.Parameter(torch.randn(4, generator=generator))
        self.extra = torch.nn.Parameter(torch.randn(3, 4, generator=generator))
        self.register_buffer("seen", torch.randn(4, generator=generator))
        self.register_buffer("mask", torch.tensor([-torch.inf, RANK]))

    def forward(self, x, use_extra=True):
        with torch.no_grad():
            self.seen += x.mean((0, 1)) / 10
        y = (x * self.scale + self.shift + self.seen).tanh()
        return (y * self.extra if use_extra else y).square().mean()


def batch(step, device):
    """Each rank has its own size, and so its own graph."""
    return (everyones(2 + RANK, 3, 4, seed=step)[RANK] / 10).to(device)


def backward(ddp, step, device):
    ddp(batch(step, device)).backward()


def train(device, options, prepare, run, steps, context, set_to_none):
    model = Model().to(device)
    ddp = DistributedDataParallel(model, process_group=GLOO if device == "cpu" else None, **options)
    ddp = prepare(ddp, device) or ddp
    optimizer, history = torch.optim.SGD(model.parameters(), 0.5), []
    with context(ddp):
        for step in range(steps):
            optimizer.zero_grad(set_to_none)
            run(ddp, step, device)
            if RANK == 0:
                model.shift.grad.norm().item()  # As a logger does.
            history.append([p.grad.clone() for p in model.parameters() if p.grad is not None])
            optimizer.step()
            torch_xla.sync()
    return history, model.state_dict()


def compare(
    prepare=lambda ddp, device: None,
    run=backward,
    steps=STEPS,
    context=contextlib.nullcontext,
    set_to_none=True,
    tolerance=1e-4,
    **options,
):
    results = [
        train(device, options, prepare, run, steps, context, set_to_none)
        for device in ("xla", "cpu")
    ]
    torch.testing.assert_close(*results, check_device=False, rtol=tolerance, atol=tolerance)


compare_views = functools.partial(compare, gradient_as_bucket_view=True)


def defaults():
    compare()


def gradients_as_views():
    compare_views()
    compare_views(set_to_none=False)


def unused_parameters():
    def run(ddp, step, device):
        ddp(batch(step, device), use_extra=step == RANK).backward()

    compare_views(run=run, find_unused_parameters=True, bucket_cap_mb=1e-5)


def accumulation():
    def run(ddp, step, device):
        with ddp.no_sync():
            backward(ddp, step + STEPS, device)
        backward(ddp, step, device)

    compare_views(run=run)


def refusals():
    model = Model().to("xla")
    with pytest.raises(NotImplementedError, match="mixed_precision"):
        DistributedDataParallel(model, mixed_precision=_MixedPrecision(torch.bfloat16))
    with pytest.raises(NotImplementedError, match="delay_all_reduce_named_params"):
        DistributedDataParallel(
            model,
            delay_all_reduce_named_params=[("shift", model.shift)],
            param_to_hook_all_reduce=model.scale,
        )
    with pytest.raises(RuntimeError, match="only a process group of the back end 'xla'"):
        DistributedDataParallel(model, process_group=GLOO)


CHECKS = [defaults, gradients_as_views, unused_parameters, accumulation, refusals]
