"""Which GPUs and plugins this machine has, and what to do when they do not fit."""

import ctypes
import logging
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from torch_xla_triton import _C

TESTED_CUDA_PLUGIN = "0.11.2"
_OLDEST_CAPABILITY = 80
_KERNEL_MODULE_GPUS = Path("/proc/driver/nvidia/gpus")
_NVRTC = {
    "jax-cuda12-pjrt": ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    "jax-cuda13-pjrt": ("nvidia-cuda-nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
}


class PluginFile(NamedTuple):
    package: str
    version: str
    path: Path


def automatic_backend() -> str:
    if find_gpus():
        return "gpu"
    logging.getLogger("torch_xla_triton").warning(
        "No NVIDIA GPU found: using the host back end, which interprets kernels and is slow."
    )
    return "host"


def find_gpus() -> list[_C.DeviceInfo]:
    """Empty only where there really is no GPU: a broken driver is an error."""
    try:
        gpus = _C.list_devices()
        if _C.driver_version() == 0 and any(_KERNEL_MODULE_GPUS.glob("*")):
            raise RuntimeError("this machine has a GPU, but libcuda.so.1 cannot be loaded")
    except RuntimeError as error:
        raise RuntimeError(
            f"The NVIDIA driver does not work: {error}. Check nvidia-smi. A process cannot use"
            " CUDA if it was forked after CUDA had started. init('host') runs without the GPU."
        ) from error
    return gpus


def check_gpus() -> None:
    gpus = find_gpus()
    if not gpus:
        raise RuntimeError(
            "No NVIDIA GPU can be seen. Check nvidia-smi and CUDA_VISIBLE_DEVICES,"
            " or run without one through torch_xla_triton.init('host')."
        )
    for gpu in gpus:
        if gpu.capability < _OLDEST_CAPABILITY:
            raise RuntimeError(
                f"GPU {gpu.ordinal} ({gpu.name}) has compute capability {gpu.capability / 10},"
                " and Triton needs 8.0 or later. Choose another with CUDA_VISIBLE_DEVICES,"
                " or use torch_xla_triton.init('host')."
            )


def installed(package: str, file: str) -> PluginFile | None:
    try:
        found = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return None
    return PluginFile(package, found.version, Path(str(found.locate_file(file))))


def host_plugin() -> PluginFile:
    plugin = installed("xla-cpu-pjrt", "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
    if plugin is None:
        raise RuntimeError("The host back end needs its plugin: pip install xla-cpu-pjrt==0.0.1")
    return plugin


def cuda_plugin() -> PluginFile:
    driver_major = _C.driver_version() // 1000
    torch_major = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    # torch's own CUDA comes first, since the two share libraries.
    majors = sorted((13, 12), key=lambda major: major != torch_major)
    usable = [major for major in majors if major <= driver_major]
    if not usable:
        raise RuntimeError(
            f"The NVIDIA driver is for CUDA {driver_major}: update it to 12 or later."
        )
    remedy = (
        f"Install this package with its cuda{usable[0]} extra: pip install '.[cuda{usable[0]}]'"
    )

    plugins = {
        major: plugin
        for major in majors
        if (
            plugin := installed(
                f"jax-cuda{major}-pjrt", f"jax_plugins/xla_cuda{major}/xla_cuda_plugin.so"
            )
        )
    }
    if not plugins:
        raise RuntimeError(f"There is an NVIDIA GPU, but no CUDA plugin for XLA. {remedy}")
    plugin = next((plugins[major] for major in usable if major in plugins), None)
    if plugin is None:
        raise RuntimeError(
            f"The installed XLA plugin is for CUDA {max(plugins)}, but the NVIDIA driver is for"
            f" CUDA {driver_major}. Update the driver, or: {remedy}"
        )
    if _series(plugin.version) < _series(TESTED_CUDA_PLUGIN):
        raise RuntimeError(
            f"{plugin.package} {plugin.version} is too old: {TESTED_CUDA_PLUGIN} is needed."
            f" {remedy}"
        )
    if plugin.version != TESTED_CUDA_PLUGIN:
        warnings.warn(
            f"{plugin.package} {plugin.version} is untested, and launches cost more with it than"
            f" with {TESTED_CUDA_PLUGIN}.",
            stacklevel=1,
        )
    return plugin


def load_nvrtc(plugin: PluginFile) -> None:
    """cuDNN 9.10 looks for NVRTC in `nvidia/nvrtc`, where it is not, unless it is loaded already.

    A CUDA build of torch loads it too, but a CPU build does not.
    """
    if library := installed(*_NVRTC[plugin.package]):
        ctypes.CDLL(str(library.path))


def _series(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
