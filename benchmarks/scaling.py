"""What each device sends and holds in a step of examples/train_llama_on_many_gpus.py.

    python -m benchmarks.scaling fsdp 64

One GPU is enough. XLA compiles for a mock cluster, in which this process is the first device and
collectives move nothing. So the losses mean nothing, and no time is measured.
"""

import argparse
import collections
import math
import os
import re
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

SEQUENCES_PER_DEVICE = 2
# DDP regroups its buckets after the first step, so the third is like all later ones.
STEPS = 3
MIB = 2**20

_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) (?P<kind>all-(?:reduce|gather|to-all)|reduce-scatter|collective-permute)"
    r"(?P<start>-start)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")


def _bytes_of(element: str, sizes: str) -> int:
    bits = 8 if element == "pred" else int(re.sub(r"\D", "", element))
    return math.prod(map(int, filter(None, sizes.split(",")))) * bits // 8


def bytes_sent(hlo: str, devices: int) -> dict[str, float]:
    """By each device in each kind of collective, on a ring of all devices."""
    others = (devices - 1) / devices
    per_byte_of_result = {
        "all-reduce": 2 * others,
        "all-gather": others,
        "reduce-scatter": devices - 1,
        "all-to-all": others,
        "collective-permute": 1,
    }
    sent: dict[str, float] = collections.defaultdict(float)
    for found in _COLLECTIVE.finditer(hlo):
        kind = found["kind"]
        arrays = [_bytes_of(*array) for array in _ARRAY.findall(found["result"])]
        if found["start"] and kind != "all-reduce":
            arrays = arrays[len(arrays) // 2 :]  # These list their operands before their results.
        sent[kind] += sum(arrays) * per_byte_of_result[kind]
    return dict(sent)


def inputs_and_all_buffers(assignment: str) -> tuple[int, int]:
    """In bytes, from XLA's buffer assignment. A result that takes an input's buffer counts once."""
    buffers = re.findall(r"(?m)^allocation \d+: size (\d+)(.*, parameter )?", assignment)
    inputs = sum(int(size) for size, is_input in buffers if is_input)
    return inputs, sum(int(size) for size, _ in buffers)


def _start_in_mock_cluster(devices: int) -> None:
    import torch_xla_triton
    from torch_xla_triton.runtime import options

    real = options.client_options
    cluster = {"enable_mock_nccl": True, "num_nodes": devices, "visible_devices": [0]}
    cluster["mock_gpu_topology"] = f"1x{devices}x1"
    options.client_options = lambda backend: real(backend) | cluster
    torch_xla_triton.init("gpu")


def _join_mock_ranks(devices: int) -> None:
    """Our own process group, without its connections to the other ranks."""
    from torch_xla_triton.device.ranks import exchange, group, transports

    def create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        mocked: Any = group.Group(rank, size)  # type: ignore[call-arg]
        with mock.patch.object(transports, "ThroughHost"):
            mocked.exchange = exchange.Exchange(store, rank, size, timeout)
        mocked.exchange._for_xla_tensors = transports.ThroughXla(list(range(size)), size)
        # DDP reads what rank 0 broadcasts, and that is this rank.
        mocked.exchange.broadcast = lambda tensor, _: tensor.clone()
        return mocked

    dist.Backend.register_backend("mock", create, devices="xla")
    dist.init_process_group("mock", store=dist.HashStore(), rank=0, world_size=devices)


def measure(engine: str, devices: int, tiny: bool, dumps: Path) -> None:
    flags = f"--xla_dump_to={dumps} --xla_dump_hlo_as_text"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"
    os.environ["TORCH_XLA_TRITON_CACHE"] = "off"
    _start_in_mock_cluster(devices)
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import train_llama_on_many_gpus as example
    from transformers.initialization import no_init_weights

    import torch_xla_triton

    with no_init_weights():
        model = torch_xla_triton.ops.use_flash_attention(example.make_model(tiny))
    weights = sum(weight.nbytes for weight in model.parameters())
    batches = example.make_batches(
        STEPS, model.config.vocab_size, 32 if tiny else 4096, SEQUENCES_PER_DEVICE * devices
    )
    if engine == "ddp":
        _join_mock_ranks(devices)
    model, place = getattr(example, f"with_{engine}")(model)
    for _ in example.train(model, map(place, batches)):
        torch.xla.synchronize()  # type: ignore[attr-defined]
        # DDP's step is several graphs. Under SPMD it is one, but the allocator cannot be asked.
        in_allocator = _memory_and_reset_peak() if engine == "ddp" else None

    # The last graph with collectives is that of the last steps, which have them in no other.
    programs = sorted(dumps.glob("*after_optimizations.txt"))
    *_, program = (path for path in programs if bytes_sent(path.read_text(), devices))
    sent = bytes_sent(program.read_text(), devices)
    assignment = program.with_name(f"{program.stem}-buffer-assignment.txt")
    held, peak = in_allocator or inputs_and_all_buffers(assignment.read_text())
    # Both methods have to sum the gradients, and to give every device each new weight.
    least_sent = 2 * weights * (devices - 1) / devices
    # The weights and Adam's two moments.
    least_held = 3 * weights / (devices if engine == "fsdp" else 1)
    kinds = ", ".join(f"{kind} {count / MIB:,.0f}" for kind, count in sent.items())
    print(f"{engine} on {devices} devices, in MiB for each. The weights are {weights / MIB:,.0f}.")
    total = sum(sent.values())
    print(f"sent in a step: {total / MIB:,.0f} ({kinds}), least {least_sent / MIB:,.0f}")
    print(f"held between steps: {held / MIB:,.0f}, least {least_held / MIB:,.0f}")
    print(f"peak: {peak / MIB:,.0f}", flush=True)


def _memory_and_reset_peak() -> tuple[int, int]:
    memory = torch.cuda.memory_allocated("xla"), torch.cuda.max_memory_allocated("xla")
    torch.cuda.reset_peak_memory_stats("xla")
    return memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=str.lower, choices=["ddp", "fsdp"])
    parser.add_argument("devices", type=int)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--dumps", type=Path, help="an empty folder in which to keep XLA's dumps")
    options = parser.parse_args()
    if options.devices < 2:
        parser.error("devices must be 2 or more")
    with tempfile.TemporaryDirectory() as folder:
        measure(options.engine, options.devices, options.tiny, options.dumps or Path(folder))


if __name__ == "__main__":
    main()
