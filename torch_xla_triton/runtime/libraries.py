"""NVIDIA's libraries and tools: which versions there are, and what those cannot do."""

import contextlib
import ctypes
import functools
import os
import subprocess
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

import triton

from torch_xla_triton.runtime import discovery

# As the libraries write them: 9.10.1 is 91001, and 12.8.4 is 120804.
_OLDEST_CUDNN, _OLDEST_CUBLAS = 91001, 120100
# The first cuDNN whose attention runs on each compute capability. For others, none is known.
_CUDNN_ATTENTION_SINCE = {90: _OLDEST_CUDNN, 100: _OLDEST_CUDNN, 103: 91100, 120: _OLDEST_CUDNN}
_CUBLAS_THAT_FREES_TWICE = range(120800, 130200)
_CAPABILITIES_WITH_TENSOR_MEMORY = range(100, 120)
# XLA compiles with these, or compiles their algorithms into a program.
_PACKAGES = (
    *("cublas", "cudnn", "cufft", "cusolver", "cusparse", "nccl"),
    *("cuda-nvcc", "cuda-nvrtc", "cuda-runtime", "nvjitlink", "nvvm"),
)
_ASSEMBLERS = {
    "nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc/bin/ptxas",
    "nvidia-cuda-nvcc": "nvidia/cu13/bin/ptxas",
}


class Versions(NamedTuple):
    """Of the libraries that the plugin will call. 0 is one that is missing."""

    cudnn: int
    cublas: int


@functools.cache
def versions(plugin: discovery.PluginFile) -> Versions:
    major = 13 if "cuda13" in plugin.package else 12
    packages = plugin.path.parents[2] / "nvidia"

    def ask(folder: str, name: str, function: str) -> int:
        # In the loader's order: one that torch has loaded, the plugin's neighbour, the system's.
        for path, mode in [(name, os.RTLD_NOLOAD), (packages / folder / name, 0), (name, 0)]:
            with contextlib.suppress(OSError):
                return getattr(ctypes.CDLL(str(path), mode), function)()
        return 0

    cublas_folder = "cu13/lib" if major == 13 else "cublas/lib"
    return Versions(
        ask("cudnn/lib", "libcudnn.so.9", "cudnnGetVersion"),
        ask(cublas_folder, f"libcublasLt.so.{major}", "cublasLtGetVersion"),
    )


def describe(plugin: discovery.PluginFile) -> str:
    """What a compiled program depends on, for the key of the compilation cache."""
    installed = {}
    for name in (f"nvidia-{stem}{end}" for stem in _PACKAGES for end in ("", "-cu12", "-cu13")):
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    # The variable makes cuBLAS and cuDNN offer other algorithms.
    return f"{versions(plugin)} {installed} {os.environ.get('NVIDIA_TF32_OVERRIDE')}"


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def check(found: Versions, capabilities: Sequence[int]) -> None:
    """JAX makes these checks when it loads the plugin, which makes none itself."""
    for name, version, oldest in [
        ("cuDNN", found.cudnn, _OLDEST_CUDNN),
        ("cuBLAS", found.cublas, _OLDEST_CUBLAS),
    ]:
        if 0 < version < oldest:
            raise RuntimeError(
                f"{name} {_dotted(version)} is too old for XLA, which needs {_dotted(oldest)}."
                " Install this package with its cuda12 or cuda13 extra."
            )
    if cublas_must_run_alone(found, capabilities):
        warnings.warn(
            f"On this GPU, cuBLAS {_dotted(found.cublas)} can silently corrupt the data of a kernel"
            " that runs at the same time. XLA will run one kernel at a time. Do not use CUDA"
            " tensors or other streams while it runs, or move to cuBLAS 13.2 and the cuda13 extra.",
            stacklevel=1,
        )


def cublas_must_run_alone(found: Versions, capabilities: Sequence[int]) -> bool:
    """Its kernels free their tensor memory more than once, when it may be another kernel's."""
    return found.cublas in _CUBLAS_THAT_FREES_TWICE and any(
        capability in _CAPABILITIES_WITH_TENSOR_MEMORY for capability in capabilities
    )


def has_cudnn_attention(found: Versions, capability: int) -> bool:
    since = _CUDNN_ATTENTION_SINCE.get(capability)
    return since is not None and found.cudnn >= since


def choose_assembler(capability: int) -> None:
    """Triton's own ptxas may be older than the GPU: that of 3.5 lacks 10.3 and 12.1."""
    if capability < 100:
        return
    knobs = triton.knobs.nvidia
    # Triton 3.6 added a second one, for these GPUs.
    knob = "ptxas_blackwell" if hasattr(knobs, "ptxas_blackwell") else "ptxas"
    if _can_assemble(getattr(knobs, knob).path, capability):
        return
    for package, file in _ASSEMBLERS.items():
        found = discovery.installed(package, file)
        if found and _can_assemble(str(found.path), capability):
            setattr(knobs, knob, str(found.path))
            return
    warnings.warn(
        f"No ptxas here knows compute capability {capability / 10}, so Triton kernels will not"
        " compile. Upgrade Triton, or the package nvidia-cuda-nvcc-cu12 or nvidia-cuda-nvcc.",
        stacklevel=1,
    )


def _can_assemble(ptxas: str, capability: int) -> bool:
    manual = subprocess.run([ptxas, "--help"], capture_output=True, text=True, check=False)
    return f"'sm_{capability}a'" in manual.stdout
