"""`init()`: picks a back end, starts its plugin and installs the patches."""

import os
import threading

from torch_xla.experimental import plugins

from torch_xla_triton import patches
from torch_xla_triton._entry_points import DEVICE_BACKENDS, GpuPlugin, HostPlugin
from torch_xla_triton.hlo import xlac
from torch_xla_triton.host import handler
from torch_xla_triton.kernel import jit
from torch_xla_triton.runtime import backend as backends
from torch_xla_triton.runtime import cache, discovery, options

_lock = threading.RLock()


def init(backend: str = "auto", *, cache_dir: str | os.PathLike[str] | None = None) -> None:
    """Makes "xla" the GPU, or the host, and lets Triton kernels take XLA tensors.

    Call it before the first XLA tensor. Calling it again is harmless.

    Args:
        backend: "gpu", "host", or "auto" for the host only where there is no NVIDIA GPU.
        cache_dir: A folder in which compiled graphs and autotuning results are kept for later
            processes, as with `torch_xla.runtime.initialize_cache`.
    """
    wanted = str(backend).strip().lower()
    if wanted not in ("auto", "gpu", "host"):
        raise ValueError(f"backend must be 'auto', 'gpu' or 'host', not {backend!r}")
    with _lock:
        if not backends.is_started():
            _start(wanted)
        elif wanted not in ("auto", backends.current().name):
            raise RuntimeError(
                f"init({wanted!r}) came after the {backends.current().name} back end had started."
                " A process has one back end: ask for it in the first init()."
            )
    if cache_dir is not None:
        cache.use_folder(cache_dir)


def _device_backend() -> str | None:
    return DEVICE_BACKENDS.get(os.environ.get("PJRT_DEVICE", ""))


def _start(wanted: str) -> None:
    if xlac.runtime_is_initialized():
        raise RuntimeError(
            f"torch_xla has already started on {os.environ.get('PJRT_DEVICE')}."
            " Call torch_xla_triton.init() before the first XLA tensor or device query."
        )
    if options.flag("XLA_DISABLE_FUNCTIONALIZATION"):
        raise RuntimeError(
            "Triton launches need functionalization: unset XLA_DISABLE_FUNCTIONALIZATION."
        )
    jit.check_version()
    if wanted == "auto":
        wanted = "host" if _device_backend() == "host" else discovery.automatic_backend()
    options.client_options(wanted)  # Reports a bad setting now, rather than at the first tensor.

    if wanted == "gpu":
        backends.start_gpu()
    else:
        backends.start_host(handler.run)
    patches.install(on_host=wanted == "host")

    if _device_backend() != wanted:
        os.environ["PJRT_DEVICE"] = wanted.upper()
    if os.environ["PJRT_DEVICE"] not in xlac.registered_devices():
        plugins.use_dynamic_plugins()
        plugin = GpuPlugin() if wanted == "gpu" else HostPlugin()
        plugins.register_plugin(os.environ["PJRT_DEVICE"], plugin)
