"""Prepares for `import torch_xla`, whatever a program imports first.

torch loads this through an entry point, so it imports nothing heavy, and acts only once torch_xla
looks for its extension.
"""

import atexit
import ctypes
import logging
import os
import sys
from pathlib import Path
from typing import Any

_EXTENSION = "_XLAC"
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_DEFAULT_DEVICE_NOTICE = "Defaulting to PJRT_DEVICE=CPU"


class _Watcher:
    """An import finder that only acts as a hook, and leaves the finding to the others."""

    has_set_variable = False

    def find_spec(self, name: str, *_: Any) -> None:
        if name != _EXTENSION:
            return
        # torch_xla links libpython, which some Python builds keep off the loader's path.
        library = Path(sys.base_prefix, "lib", "libpython{}.{}.so.1.0".format(*sys.version_info))
        if library.exists():
            ctypes.CDLL(str(library))
        # It imports Inductor, which asks whether CUDA is available. Asking the driver would start
        # it, and then a forked child could not.
        if _ASK_NVML not in os.environ:
            os.environ[_ASK_NVML] = "1"
            self.has_set_variable = True


_watcher: Any = _Watcher()


def before_torch_xla() -> None:
    if _EXTENSION not in sys.modules and _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def after_torch_xla() -> None:
    """Called near the end of its import, just before it chooses a default device."""
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    if _watcher.has_set_variable:
        _watcher.has_set_variable = False
        os.environ.pop(_ASK_NVML, None)
    if "PJRT_DEVICE" not in os.environ:
        logging.root.addFilter(_hold_back_notice)


def _hold_back_notice(record: logging.LogRecord) -> bool:
    """Delays torch_xla's notice until exit, since `init()` may still replace that default."""
    if record.msg != _DEFAULT_DEVICE_NOTICE:
        return True
    atexit.register(_report_default_device)
    return False


def _report_default_device() -> None:
    has_run = sys.modules[_EXTENSION]._xla_runtime_is_initialized()
    if has_run and os.environ.get("PJRT_DEVICE") == "CPU":
        logging.getLogger("torch_xla_triton").warning(
            "XLA ran on the CPU. To use a GPU, call torch_xla_triton.init() or set PJRT_DEVICE=GPU."
        )
