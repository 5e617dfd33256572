"""Checks the names that are given to `init(as_cuda=...)`. See Note [As CUDA]."""

import importlib.util
import sys
import warnings
from collections.abc import Iterable

from torch_xla_triton.cuda.as_cuda import device_names, importing


def checked_names(given: str | Iterable[str]) -> list[str]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, Iterable):
        raise TypeError(f"as_cuda must be a list of package names, not {given!r}")
    return list(map(_checked_name, names))


def _checked_name(given: str) -> str:
    if not isinstance(given, str):
        raise TypeError(f"as_cuda takes the names of packages, not {given!r}")
    name = given.strip().replace("-", "_")
    top = name.partition(".")[0]
    if not all(part.isidentifier() for part in name.split(".")) or top in importing.NEVER:
        raise ValueError(f"as_cuda cannot take {given!r}: name a package that is written for CUDA.")
    if name == "__main__" or any(importing.is_in(name, known) for known in importing.packages):
        return name
    if name in sys.modules and not device_names.is_rewritten_module(name):
        raise RuntimeError(
            f"as_cuda names '{name}', which is already imported. Call init() before importing it."
        )
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        if importlib.util.find_spec(top.lower()):
            return _checked_name(name.lower())
        warnings.warn(f"as_cuda names '{name}', but no such package is installed.", stacklevel=4)
    return name
