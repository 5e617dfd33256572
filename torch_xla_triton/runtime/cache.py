"""The persistent cache: a folder of XLA's executables and of `torch.compile`'s traces.

An entry's name is a digest of all that its contents depend on, so no entry is ever out of date. The
file holds a checksum and then the contents. It is written under another name and then renamed, so
processes share the folder with no lock. The entries that were used least recently make room.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import uuid
from collections import Counter
from pathlib import Path

from torch_xla_triton.patching import at_init, replace
from torch_xla_triton.runtime import options
from torch_xla_triton.xla import counters

_FORMAT_VERSION = 1
# The settings live in the environment, as torch_xla's do, so that child processes inherit them.
_IS_ON = "TORCH_XLA_TRITON_CACHE"
_FOLDER = "TORCH_XLA_TRITON_CACHE_DIR"
_LIMIT = "TORCH_XLA_TRITON_CACHE_MIB"
_READ_ONLY = "XLA_PERSISTENT_CACHE_READ_ONLY"
_TORCH_XLA_FOLDER = "XLA_PERSISTENT_CACHE_PATH"

_DEFAULT_MIB = 4096
# A smaller entry counts as this much, which bounds the number of files too.
_SMALLEST_ENTRY = 128 << 10
# Listing the folder is slow, so a process does it each time it has added this share of the limit.
_SLACK = 1 / 16
# Nothing else in the folder is ever deleted.
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(xla|trace|[0-9a-f]{32}\.partial)")

# By folder: what this process may still add before it lists the folder again.
_allowance: Counter[Path] = Counter()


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


def check_settings() -> None:
    folder()
    _limit()
    options.flag(_READ_ONLY)


def folder() -> Path | None:
    """None if the cache is off."""
    if not options.flag(_IS_ON, default=True):
        return None
    if path := os.environ.get(_FOLDER) or os.environ.get(_TORCH_XLA_FOLDER):
        return Path(path).expanduser()
    homes = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    return next((Path(home, "torch_xla_triton") for home in homes if os.path.isabs(home)), None)


def _limit() -> int:
    return options.integer(_LIMIT, _DEFAULT_MIB, minimum=1) << 20


def processor_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def entry_for(kind: str, *key: bytes) -> Path | None:
    """Where the contents that depend on `key` are kept. `kind` is "xla" or "trace"."""
    location = folder()
    return location and location / f"{digest(b'%d' % _FORMAT_VERSION, *key).hex()}.{kind}"


def read(entry: Path) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        whole = entry.read_bytes()
    except OSError:
        return None
    checksum, contents = whole[:32], whole[32:]
    if checksum != digest(entry.name.encode(), contents):
        return None
    if not options.flag(_READ_ONLY):
        with contextlib.suppress(OSError):
            os.utime(entry)
    return contents


def write(entry: Path, contents: bytes) -> None:
    """A folder that cannot be written costs one warning."""
    size = max(len(contents), _SMALLEST_ENTRY)
    if options.flag(_READ_ONLY) or size > _limit():
        return
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        # Entries are code that later processes run, so other users must not be able to add any.
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(entry.parent, size)
        partial.write_bytes(digest(entry.name.encode(), contents) + contents)
        partial.replace(entry)
    except OSError as error:
        _warn_once(entry.parent, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.lru_cache(maxsize=16)
def _warn_once(location: Path, reason: str) -> None:
    logging.getLogger("torch_xla_triton").warning(
        "The compilation cache cannot write to %s: %s. Set %s to another folder, or %s=off.",
        *(location, reason, _FOLDER, _IS_ON),
    )


def _make_room(location: Path, size: int) -> None:
    if _allowance[location] < size:
        _allowance[location] = max(size, int(_limit() * _SLACK))
        _shrink(location, _limit() - _allowance[location])
    _allowance[location] -= size


def _shrink(location: Path, room: int) -> None:
    """What a killed writer has left goes too, once it is among the oldest."""
    files = []
    for name in filter(_OUR_FILES.fullmatch, os.listdir(location)):
        with contextlib.suppress(FileNotFoundError):
            status = (location / name).stat()
            files.append((status.st_mtime_ns, max(status.st_size, _SMALLEST_ENTRY), name))
    for _, size, name in sorted(files, reverse=True):
        if (room := room - size) < 0:
            (location / name).unlink(missing_ok=True)


class ExecutableStore:
    """The Python half of csrc/pjrt/compile_cache.h. A key is an entry's path."""

    def __init__(self, environment: str) -> None:
        self._environment = environment

    def key(self, program: bytes, compile_options: bytes) -> str | None:
        flags = os.environ.get("XLA_FLAGS", "")
        if "--xla_dump" in flags:
            return None  # XLA dumps only what it compiles.
        # The program names each kernel by its digest.
        context = f"{self._environment} {flags.split()}"
        entry = entry_for("xla", context.encode(), program, compile_options)
        return str(entry) if entry else None

    def load(self, key: str) -> bytes | None:
        return read(Path(key))

    def save(self, key: str, executable: bytes) -> None:
        counters.add("TritonPersistentCacheMiss")
        write(Path(key), executable)

    def count_hit(self) -> None:
        counters.add("TritonPersistentCacheHit")
