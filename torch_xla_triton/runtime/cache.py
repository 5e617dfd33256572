"""The persistent compilation cache, which the adapter consults before every compilation.

An entry is the SHA-256 of its key and contents, then the plugin's serialized executable.
"""

import hashlib
import os
import uuid
from pathlib import Path

from torch_xla_triton.patching import at_init, replace
from torch_xla_triton.runtime import options
from torch_xla_triton.xla import counters

_FORMAT_VERSION = 1
# The folder lives in the environment, as torch_xla's does, so that child processes inherit it.
_FOLDER = "TORCH_XLA_TRITON_CACHE_DIR"
_READ_ONLY = "XLA_PERSISTENT_CACHE_READ_ONLY"
_TORCH_XLA_FOLDER = "XLA_PERSISTENT_CACHE_PATH"


@replace("torch_xla.runtime", "initialize_cache")
def use_folder(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """torch_xla's own cache would add entries in every process, and never read one."""
    location = Path(path).expanduser().absolute()
    if location.exists() and not location.is_dir():
        raise NotADirectoryError(f"The compilation cache needs a folder, but {location} is a file.")
    os.environ[_FOLDER] = str(location)
    os.environ[_READ_ONLY] = str(int(readonly))


@at_init()
def take_over_from_torch_xla() -> None:
    """torch_xla would start its own cache if it found this variable."""
    if path := os.environ.pop(_TORCH_XLA_FOLDER, ""):
        os.environ[_FOLDER] = path


def folder() -> Path | None:
    path = os.environ.get(_FOLDER) or os.environ.get(_TORCH_XLA_FOLDER)
    return Path(path).expanduser() if path else None


def processor_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


class ExecutableStore:
    """The Python half of csrc/pjrt/compile_cache.h. A key is an entry's path."""

    def __init__(self, environment: str) -> None:
        self._environment = environment

    def key(self, program: bytes, compile_options: bytes) -> str | None:
        location = folder()
        if location is None:
            return None
        # The program names each kernel by its digest.
        context = f"{_FORMAT_VERSION} {self._environment} {os.environ.get('XLA_FLAGS', '').split()}"
        return str(location / f"{_digest(context.encode(), program, compile_options).hex()}.xla")

    def load(self, key: str) -> bytes | None:
        entry = Path(key)
        if not entry.exists():
            return None
        contents = entry.read_bytes()
        checksum, executable = contents[:32], contents[32:]
        return executable if checksum == _digest(entry.name.encode(), executable) else None

    def save(self, key: str, executable: bytes) -> None:
        counters.add("TritonPersistentCacheMiss")
        if options.flag(_READ_ONLY):
            return
        entry = Path(key)
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(_digest(entry.name.encode(), executable) + executable)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)

    def count_hit(self) -> None:
        counters.add("TritonPersistentCacheHit")
