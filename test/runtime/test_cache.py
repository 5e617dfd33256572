"""The persistent compilation cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torch_xla_triton.runtime import cache

PROGRAM = """
    import torch, torch_xla, torch_xla_triton, triton, triton.language as tl
    from support import counter, xla
    {start}

    @triton.jit
    def helper(value):
        return value + {amount}

    @triton.jit
    def kernel(out):
        tl.store(out, helper(tl.load(out)))

    out = xla([0.0])
    kernel[(1,)](out)
    torch_xla.sync()
    print(out.item(), torch.compile(lambda x: x * 5)(xla([3.0])).item())
    print(*map(counter, ("TritonPersistentCacheHit", "TritonPersistentCacheMiss")))
    print(counter("TritonTraceCacheHit"))
"""


def test_a_second_process_compiles_only_what_changed(run_program, tmp_path):
    folder = tmp_path / "a cache" / "torch_xla_triton"

    def run(amount, start, **variables):
        program = PROGRAM.format(amount=amount, start=start)
        return run_program(program, TORCH_XLA_TRITON_CACHE=None, **variables).stdout.split()

    default = "torch_xla_triton.init()"
    ours = f"torch_xla_triton.init(cache_dir={str(folder)!r})"
    theirs = f"torch_xla.runtime.initialize_cache({str(folder)!r})"
    assert run(1, f"{theirs}; {default}") == ["1.0", "15.0", "0", "2", "0"]
    assert run(2, ours) == ["2.0", "15.0", "1", "1", "1"]
    assert run(1, default, XDG_CACHE_HOME=folder.parent) == ["1.0", "15.0", "2", "0", "1"]
    assert len(list(folder.iterdir())) == 4


def test_tritons_cache_may_come_from_an_installation_that_is_gone(run_program, tmp_path):
    program = f"""
        import os, torch
        os.environ["TRITON_CACHE_DIR"] = {str(tmp_path / "kernels")!r}
        import torch_xla_triton
        from support import add, xla
        torch_xla_triton.init()

        x = torch.randn(80)
        compiled = add.warmup(*[torch.float32] * 3, 64, BLOCK=64, grid=(1,))
        for start in STARTS:
            out = torch.empty(64, device="xla")
            compiled[(1, 1, 1)](xla(x)[start:], xla(x), out, 64, 64)
            assert torch.equal(out.cpu(), x[start : start + 64] + x[:64])
    """
    run_program(program.replace("STARTS", "[0]"))
    [metadata] = (tmp_path / "kernels").glob("*/add.json")
    assert "/triton/backends/" in metadata.read_text()
    metadata.write_text(metadata.read_text().replace("/triton/backends/", "/gone/triton/backends/"))
    # A misaligned slice needs a variant, which is compiled with the cached kernel's options.
    run_program(program.replace("STARTS", "[0, 1]"))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.os, "environ", {})
    cache.use_folder(tmp_path / "new" / "folder")
    return cache.ExecutableStore("a plugin on a device")


def test_the_key_covers_everything(store):
    keys = {
        store.key(b"program", b"options"),
        store.key(b"program", b"other"),
        store.key(b"programo", b"ptions"),
    }
    keys.add(cache.ExecutableStore("another device").key(b"program", b"options"))
    cache.os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    keys.add(store.key(b"program", b"options"))
    assert len(keys) == 5
    cache.os.environ["XLA_FLAGS"] = "--xla_dump_to=dumps"
    assert store.key(b"program", b"options") is None


def test_damaged_and_foreign_entries_are_rebuilt(store):
    key, other = store.key(b"one", b""), store.key(b"two", b"")
    store.save(key, b"executable" * 50)
    store.save(other, b"another")
    whole = Path(key).read_bytes()
    for contents in whole[:-1], whole[:10], b"", b"someone else's file", Path(other).read_bytes():
        Path(key).write_bytes(contents)
        assert store.load(key) is None
        store.save(key, b"rebuilt")
        assert store.load(key) == b"rebuilt"


def test_writers_share_a_folder(store):
    key = store.key(b"one", b"")
    versions = [bytes([number]) * 300_000 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda version: store.save(key, version) or store.load(key), versions))
    assert set(seen) <= set(versions)
    assert list(cache.folder().iterdir()) == [Path(key)]


def test_a_read_only_cache_and_a_file_for_a_folder(store, tmp_path):
    cache.use_folder(tmp_path, readonly=True)
    store.save(store.key(b"one", b""), b"executable")
    assert not list(tmp_path.iterdir())
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        cache.use_folder(__file__)


def test_the_default_folder_and_the_switch(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.os, "environ", {"HOME": str(tmp_path), "XDG_CACHE_HOME": "relative"})
    assert cache.folder() == tmp_path / ".cache" / "torch_xla_triton"
    cache.os.environ["TORCH_XLA_TRITON_CACHE"] = " Off "
    cache.use_folder(tmp_path)
    assert cache.folder() is None
    cache.os.environ["TORCH_XLA_TRITON_CACHE_MIB"] = "lots"
    with pytest.raises(ValueError, match="TORCH_XLA_TRITON_CACHE_MIB"):
        cache.check_settings()


def test_the_entries_used_least_recently_make_room(store):
    cache.os.environ["TORCH_XLA_TRITON_CACHE_MIB"] = "1"
    keys = [store.key(bytes([number]), b"") for number in range(8)]
    store.save(keys[0], b"0" * 300_000)
    theirs, killed = cache.folder() / "notes.xla", Path(keys[7]).with_suffix(f".{0:032}.partial")
    for file in (theirs, killed):
        file.write_bytes(b"?" * 300_000)
        os.utime(file, (0, 0))
    for number, key in enumerate(keys[1:], 1):
        store.save(key, b"1" * 300_000)
        os.utime(key, (number, number))
        assert store.load(keys[0])
    store.save(keys[1], b"too large" * 300_000)
    assert set(cache.folder().iterdir()) == {theirs, *map(Path, (keys[0], keys[6], keys[7]))}


def test_a_folder_that_cannot_be_written_warns_once(store, caplog):
    cache.os.environ["TORCH_XLA_TRITON_CACHE_DIR"] = f"{__file__}/cache"
    for program in (b"one", b"two"):
        store.save(key := store.key(program, b""), b"executable")
        assert store.load(key) is None
    assert caplog.text.count("cannot write") == 1
