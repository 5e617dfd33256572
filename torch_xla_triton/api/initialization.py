"""`init()`: starts a back end, and makes it torch_xla's device."""

import os
from collections.abc import Iterable

from torch_xla.experimental import plugins

from torch_xla_triton.api.entry_points import DEVICE_BACKENDS, GpuPlugin, HostPlugin
from torch_xla_triton.api.start import start
from torch_xla_triton.cuda.as_cuda import already_loaded, importing, package_names
from torch_xla_triton.runtime import backend as backends
from torch_xla_triton.runtime import cache
from torch_xla_triton.xla import xlac


def init(
    backend: str = "auto",
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    as_cuda: Iterable[str] = (),
) -> None:
    """Makes "xla" the GPU, or the host, and lets Triton kernels take XLA tensors.

    Call it before the first XLA tensor. Calling it again is harmless.

    Args:
        backend: "gpu", "host", or "auto" for the host only where there is no NVIDIA GPU.
        cache_dir: Where compiled graphs are kept for later processes, in place of
            `~/.cache/torch_xla_triton`.
        as_cuda: Packages written for CUDA, and not yet imported. They see XLA tensors as CUDA
            tensors, and what they allocate on "cuda" lands on XLA. With "__main__", so does the
            rest of the calling script, which then runs inside this call.

    Example:
        >>> torch_xla_triton.init()
        >>> (torch.ones(2, device="xla") + 1).tolist()
        [2.0, 2.0]
    """
    wanted = str(backend).strip().lower()
    if wanted not in ("auto", "gpu", "host"):
        raise ValueError(f"backend must be 'auto', 'gpu' or 'host', not {backend!r}")
    if wanted == "auto" and _named_backend() == "host" and not backends.is_started():
        wanted = "host"
    names = package_names.checked_names(as_cuda)
    start(wanted)
    if not xlac.runtime_is_initialized():
        _select_device(backends.current().name)
    if cache_dir is not None:
        cache.use_folder(cache_dir)
    importing.packages.update(set(names) - {"__main__"})
    if "__main__" in names:
        already_loaded.take_over_main()


def _named_backend() -> str | None:
    return DEVICE_BACKENDS.get(os.environ.get("PJRT_DEVICE", ""))


def _select_device(name: str) -> None:
    if _named_backend() != name:
        os.environ["PJRT_DEVICE"] = name.upper()
    # torch_xla has usually found the device through our entry points already.
    if os.environ["PJRT_DEVICE"] not in xlac.registered_devices():
        plugins.use_dynamic_plugins()
        plugin = GpuPlugin() if name == "gpu" else HostPlugin()
        plugins.register_plugin(os.environ["PJRT_DEVICE"], plugin)
