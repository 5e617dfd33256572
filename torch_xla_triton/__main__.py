"""python -m torch_xla_triton [auto|gpu|host]      checks the installation
python -m torch_xla_triton SCRIPT [ARGUMENTS]   runs a script that was written for CUDA, on XLA
python -m torch_xla_triton -m MODULE [ARGUMENTS]
"""

import logging
import os
import platform
import sys
from importlib import metadata

_PACKAGES = ("torch_xla_triton", "torch", "torch_xla", "triton")


def _show(what: str, value: object) -> None:
    print(f"{what:18}{value}", flush=True)


def _check(wanted: str) -> None:
    _show("Python", platform.python_version())
    for package in _PACKAGES:
        _show(package, metadata.version(package))

    # Imported late, so that the versions are shown even if these fail.
    logging.disable(logging.WARNING)  # The lines below say which back end it is.
    from torch_xla_triton import _C, init
    from torch_xla_triton.api import self_check
    from torch_xla_triton.runtime import backend, discovery

    driver = _C.driver_version()
    _show("NVIDIA driver", f"for CUDA {driver // 1000}.{driver % 1000 // 10}" if driver else "none")
    if wanted != "host":
        gpus = [f"{gpu.name} (capability {gpu.capability / 10})" for gpu in discovery.find_gpus()]
        _show("GPU", ", ".join(gpus) or "none")
    init(wanted)
    running = backend.current()
    api = "{}.{}".format(*running.plugin.api_version)
    _show("plugin", f"{running.file.package} {running.file.version}, PJRT API {api}")
    _show("back end", running.name)
    self_check.run_a_kernel()
    _show("kernel", "ran, and its result is right")


def _report_check(backend: str) -> int:
    try:
        _check(backend)
    except ImportError as error:
        print(
            f"FAILED: {error}\nInstall torch 2.9 and torch_xla 2.9.0, then reinstall this package."
        )
        return 1
    except Exception as error:
        print(f"FAILED: {error}")
        return 1
    return 0


def main() -> int:
    first, *rest = sys.argv[1:] or ["auto"]
    if first in ("-h", "--help"):
        print(__doc__, end="")
        return 0
    if not rest and (backend := first.strip().lower()) in ("auto", "gpu", "host"):
        return _report_check(backend)
    if not (rest if first == "-m" else os.path.exists(first)):
        problem = "-m needs a module" if first == "-m" else f"can't open file {first!r}"
        print(f"torch_xla_triton: {problem}. Usage:\n{__doc__}", end="", file=sys.stderr)
        return 2

    from torch_xla_triton.api import scripts

    if first == "-m":
        scripts.run_module(rest[0], rest[1:])
    else:
        scripts.run_script(first, rest)
    return 0


if __name__ == "__main__":
    sys.exit(main())
