"""Starts a back end and applies all that the package declares, once for each process."""

import importlib
import os
import threading
from pathlib import Path

from torch_xla_triton import patching
from torch_xla_triton.dispatch import registry
from torch_xla_triton.kernel import jit
from torch_xla_triton.runtime import backend, cache, discovery, options
from torch_xla_triton.xla import xlac

_lock = threading.RLock()


def start(wanted: str) -> None:
    """`wanted` is "gpu", "host" or "auto"."""
    with _lock:
        if not backend.is_started():
            _start(wanted)
        elif wanted not in ("auto", backend.current().name):
            raise RuntimeError(
                f"init({wanted!r}) came after the {backend.current().name} back end had started."
                " A process has one back end: ask for it in the first init()."
            )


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
        wanted = discovery.automatic_backend()
    options.client_options(wanted)  # Reports a bad setting now, rather than at the first tensor.
    options.flag(options.FUSION)
    cache.check_settings()

    if wanted == "gpu":
        backend.start_gpu()
    else:
        from torch_xla_triton.host import handler  # A process on a GPU never loads it.

        backend.start_host(handler)
    import_declarations()
    registry.install()
    patching.apply_all()


def import_declarations() -> None:
    """Any module may declare patches and operators' layers. See Note [Patches]."""
    package = Path(patching.__file__).parent
    for file in sorted(package.glob("*/**/*.py")):
        parts = file.relative_to(package.parent).with_suffix("").parts
        if parts[1] != "host":
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
