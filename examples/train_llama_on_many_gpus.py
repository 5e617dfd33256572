"""Trains the Llama of train_llama.py on several devices, with torch_xla's own engines.

    torchrun --nproc-per-node=gpu examples/train_llama_on_many_gpus.py ddp
    python examples/train_llama_on_many_gpus.py fsdp

`ddp` has a process and a copy of the model for each device. `fsdp` has one process, and SPMD gives
each device a part of every weight. Both split each batch, so with the same `--batch` they should
print the same losses. Neither has run on several real GPUs.
"""

import argparse
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend  # Registers the "xla" process group.
import torch_xla.runtime as xr
from train_llama import make_batches, make_model

import torch_xla_triton

# The model to train, and what puts a whole batch on its devices.
Setup = tuple[torch.nn.Module, Callable[[torch.Tensor], torch.Tensor]]


def with_ddp(model: torch.nn.Module) -> Setup:
    model = torch.nn.parallel.DistributedDataParallel(
        torch.compile(model.to("xla")),
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        init_sync=False,  # Every rank makes the model from the same seed.
    )
    return model, lambda batch: batch.chunk(dist.get_world_size())[dist.get_rank()].to("xla")


def with_fsdp(model: torch.nn.Module) -> Setup:
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel,
    )

    xr.use_spmd()
    count = xr.global_runtime_device_count()
    mesh = xs.Mesh(list(range(count)), (count,), ("fsdp",))

    def by_batch(tensor: torch.Tensor, mesh: xs.Mesh) -> torch.Tensor:
        xs.mark_sharding(tensor, mesh, ("fsdp", *[None] * (tensor.dim() - 1)))
        return tensor

    # Each wrapper marks its output as split by batch. Otherwise XLA may move activations between
    # the devices, rather than gather the weights. It still may where a batch has fewer tokens than
    # the vocabulary, since they are then the smaller.
    shard = functools.partial(SpmdFullyShardedDataParallel, mesh=mesh, shard_output=by_batch)
    body = model.model
    for layer in body.layers:
        layer.compile()
    body.embed_tokens = shard(body.embed_tokens)
    body.layers = torch.nn.ModuleList(map(shard, body.layers))
    body.norm, model.lm_head = shard(body.norm), shard(model.lm_head)
    return model.to("xla"), lambda batch: by_batch(batch.to("xla"), mesh)


def train(model: torch.nn.Module, batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.1, fused=True)
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        torch_xla.sync()
        yield loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=str.lower, choices=["ddp", "fsdp"])
    parser.add_argument("--batch", default=16, type=int, help="sequences on all devices together")
    parser.add_argument("--steps", default=40, type=int)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()

    torch_xla_triton.init()
    model = torch_xla_triton.ops.use_flash_attention(make_model(options.tiny))
    length = 32 if options.tiny else 4096
    batches = make_batches(options.steps, model.config.vocab_size, length, options.batch)
    if options.engine == "ddp":
        dist.init_process_group("xla", init_method="xla://")
    model, place = (with_ddp if options.engine == "ddp" else with_fsdp)(model)
    devices = dist.get_world_size() if dist.is_initialized() else xr.global_runtime_device_count()
    if options.batch % devices:
        parser.error(f"--batch must be a multiple of the {devices} devices")

    history = torch.stack(list(train(model, map(place, batches))))
    if dist.is_initialized():
        dist.all_reduce(history)
        history /= dist.get_world_size()
    if not dist.is_initialized() or dist.get_rank() == 0:
        for number, loss in enumerate(history.tolist(), start=1):
            print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
