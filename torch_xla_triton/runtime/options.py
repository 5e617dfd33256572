"""Settings from the environment, as the options of a PJRT client."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_xla_triton import _C
from torch_xla_triton.xla import modes, proto, softmax

# XLA_FLAGS can override these.
_DEFAULTS: dict[str, dict[str, Any]] = {
    # Otherwise XLA drops a cast to a narrower float and back, so `x - x.half().float()` is zero.
    "xla_allow_excess_precision": {"flag": False},
}
_GPU_DEFAULTS: dict[str, dict[str, Any]] = {
    **_DEFAULTS,
    # Otherwise XLA compares every pair of commands in a command buffer, looking for overlap.
    "xla_gpu_command_buffer_scheduling_mode": {"text": "SERIALIZE"},
    # Merging products that share an operand copies their other operands together, in every step.
    "xla_gpu_dot_merger_threshold_mb": {"number": 0},
    # cuBLAS is as fast as the matrix kernels that XLA would write, and those take long to tune.
    "xla_gpu_enable_triton_gemm": {"flag": False},
    # Otherwise XLA compiles and times several versions of every reduction in a new graph.
    "xla_gpu_experimental_enable_fusion_autotuner": {"flag": False},
    # cuBLAS's and cuDNN's algorithms are timed, but their results are not compared, as in PyTorch.
    "xla_gpu_autotune_level": {"number": 2},
    # Otherwise a graph that only some ranks compile waits a day for the others' share of the work.
    "xla_gpu_shard_autotuning": {"flag": False},
}
# Command buffers and collectives are where XLA would overlap kernels.
_ONE_KERNEL_AT_A_TIME: dict[str, dict[str, Any]] = {
    "xla_gpu_command_buffer_scheduling_mode": {"text": "SERIALIZE"},
    "xla_gpu_disable_async_collectives": {"text": "ALLCOLLECTIVES"},
}
# What XLA puts into command buffers. A compile option replaces this list, and cannot add to it.
_CAPTURED_BY_DEFAULT = (
    *("CONDITIONAL", "CUBLAS", "CUBLASLT", "CUDNN"),
    *("CUSTOM_CALL", "DYNAMIC_SLICE_FUSION", "FUSION"),
)
_TUNING_FLAGS = re.compile("autotune_level|deterministic_ops")
FUSION = "TORCH_XLA_TRITON_FUSION"
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
# The GPUs that the program wants of those that it sees. cuda/as_cuda/numbering.py replaces it.
narrow_gpus: Callable[[list[_C.DeviceInfo]], list[_C.DeviceInfo]] = list


class Process(NamedTuple):
    """This process's place among those of `torchrun` or `torch_xla.launch`."""

    local_rank: int
    local_size: int
    rank: int
    world_size: int


def _text(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def flag(name: str, default: bool = False) -> bool:
    text = _text(name)
    if text and text not in _BOOLEANS:
        raise ValueError(f"{name} must be true or false, not {os.environ[name]!r}")
    return _BOOLEANS.get(text, default)


def integer(name: str, default: int, minimum: int = 0) -> int:
    text = _text(name)
    if text and not (text.isdecimal() and int(text) >= minimum):
        raise ValueError(f"{name} must be a whole number from {minimum}, not {os.environ[name]!r}")
    return int(text) if text else default


def _fraction(name: str, default: float) -> float:
    try:
        value = float(_text(name) or default)
    except ValueError:
        value = 0.0
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {os.environ[name]!r}")
    return value


def compile_options(backend: str, one_at_a_time: bool = False) -> bytes:
    """The XLA flags that every compilation gets, as a CompileOptionsProto."""
    defaults = _GPU_DEFAULTS if backend == "gpu" else _DEFAULTS
    chosen = os.environ.get("XLA_FLAGS", "")
    flags = {name: value for name, value in defaults.items() if name not in chosen}
    if one_at_a_time:
        flags |= _ONE_KERNEL_AT_A_TIME
    if backend == "gpu":
        # This fusion hands a custom call a slice in place, and drops the call's aliasing.
        flags["xla_gpu_enable_dynamic_slice_fusion"] = {"flag": False}
    else:
        # Otherwise a maximum drops NaNs, which on the GPU it keeps.
        flags["xla_cpu_enable_fast_min_max"] = {"flag": False}
        # With fused multiply-adds, two kernels can round one value differently, so that no element
        # equals its tensor's maximum.
        flags["xla_cpu_max_isa"] = {"text": "AVX"}
    return _serialized(flags)


def for_program(backend: str, program: bytes) -> bytes:
    """The further flags of one HloModuleProto."""
    if backend != "gpu":
        return b""
    flags: dict[str, dict[str, Any]] = {}
    name = "xla_disable_hlo_passes"
    if name not in os.environ.get("XLA_FLAGS", "") and (passes := _harmful_passes(program)):
        flags[name] = {"text": ",".join(passes)}
    if modes.must_be_deterministic(program):
        flags["xla_gpu_deterministic_ops"] = {"flag": True}
    return _serialized(flags)


def _harmful_passes(program: bytes) -> list[str]:
    passes = []
    # It compiles each normalization to a single Triton kernel. That speeds up a large softmax, but
    # a chain of normalizations, as in Sinkhorn's iteration, takes minutes to compile.
    if not softmax.has_large(program):
        passes.append("triton-softmax-rewriter")
    # It has the host copy each row that a loop stacks, so the loop's body is no CUDA graph.
    if b"while" in program:
        passes.append("dynamic-slice-annotator")
    return passes


def without_tuning() -> bytes:
    """For a program whose trials would not fit in memory. XLA waits ten seconds on each of them."""
    return _serialized({"xla_gpu_autotune_level": {"number": 0}})


def with_captured_convolutions(program: bytes) -> bytes:
    """For a program whose convolutions can be in CUDA graphs. They take the host half as long."""
    name, chosen = "xla_gpu_enable_command_buffer", os.environ.get("XLA_FLAGS", "")
    # An algorithm that was not chosen by timing may be one that cannot be captured.
    if name in chosen or _TUNING_FLAGS.search(chosen) or modes.must_be_deterministic(program):
        return b""
    return _serialized({name: {"text": ",".join((*_CAPTURED_BY_DEFAULT, "CONVOLUTION"))}})


def _serialized(flags: dict[str, dict[str, Any]]) -> bytes:
    overrides = [{"name": name, "value": value} for name, value in flags.items()]
    return proto.CompileOptions(overrides=overrides).SerializeToString()


_RANK_VARIABLES = (
    *(b"PJRT_LOCAL_PROCESS_RANK", b"LOCAL_RANK", b"RANK"),
    *(b"PJRT_LOCAL_PROCESS_COUNT", b"LOCAL_WORLD_SIZE", b"WORLD_SIZE"),
)


def current_process() -> Process:
    # Every sync asks for this. Six lookups in `os.environ` would be a third of an empty sync.
    undecoded = os.environ._data  # type: ignore[attr-defined]
    return _process_for(*map(undecoded.get, _RANK_VARIABLES))


@functools.lru_cache(maxsize=1)
def _process_for(*cache_key: bytes | None) -> Process:
    # The same variables, in the same order, as torch_xla's coordinator reads.
    local_rank = integer("PJRT_LOCAL_PROCESS_RANK", integer("LOCAL_RANK", 0))
    local_size = integer("PJRT_LOCAL_PROCESS_COUNT", integer("LOCAL_WORLD_SIZE", 1))
    rank = integer("RANK", local_rank)
    return Process(local_rank, local_size, rank, integer("WORLD_SIZE", local_size))


def slurm_task() -> Process | None:
    """This process's place among several tasks of srun, unless a launcher has started it in one.

    They may be independent jobs, so they are not ranks until they make a process group.
    """
    tasks = integer("SLURM_STEP_NUM_TASKS", 1)
    if tasks <= 1 or _text("LOCAL_RANK") or _text("PJRT_LOCAL_PROCESS_RANK"):
        return None
    return Process(integer("SLURM_LOCALID", 0), 1, integer("SLURM_PROCID", 0), tasks)


def gpu_process_count() -> int:
    return integer("GPU_NUM_DEVICES", len(_C.list_devices()) or 1, minimum=1)


def local_gpus() -> list[_C.DeviceInfo]:
    """One GPU for each rank. Every GPU for a plain process, or for a host under SPMD."""
    seen = _C.list_devices()
    gpus = narrow_gpus(seen)
    if len(gpus) == 1 < len(seen):
        return gpus
    process = current_process()
    if gpus and (task := slurm_task()) and not flag("XLA_USE_SPMD"):
        return [gpus[task.local_rank % len(gpus)]]
    is_launched = _text("LOCAL_WORLD_SIZE") or _text("PJRT_LOCAL_PROCESS_COUNT")
    is_rank = is_launched or process.world_size > 1
    if process.local_size <= 1 and (not is_rank or flag("XLA_USE_SPMD")):
        return gpus
    if gpus and not is_launched:
        # A scheduler may show each rank only its own GPU, and may not give a local rank.
        has_local_rank = _text("LOCAL_RANK") or _text("PJRT_LOCAL_PROCESS_RANK")
        return [gpus[(process.local_rank if has_local_rank else process.rank) % len(gpus)]]
    if process.local_rank >= len(gpus):
        raise RuntimeError(
            f"Local rank {process.local_rank} needs a GPU of its own, but {len(gpus)} can be seen."
            " Start fewer processes, or check CUDA_VISIBLE_DEVICES."
        )
    return [gpus[process.local_rank]]


def client_options(backend: str) -> dict[str, Any]:
    if backend == "host":
        return {"cpu_device_count": integer("CPU_NUM_DEVICES", 1, minimum=1)}
    process = current_process()
    options: dict[str, Any] = {
        "allocator": "cuda_async" if flag("PJRT_ALLOCATOR_CUDA_ASYNC") else "default",
        "preallocate": flag("PJRT_ALLOCATOR_PREALLOCATE", default=True),
        "memory_fraction": _fraction("PJRT_ALLOCATOR_FRACTION", 0.75),
        "node_id": process.rank,
        "num_nodes": process.world_size,
    }
    if len(gpus := local_gpus()) < len(_C.list_devices()):
        options["visible_devices"] = [gpu.ordinal for gpu in gpus]
    return options
