"""What is assumed of NVIDIA's libraries, on versions and GPUs that the tests make up."""

import warnings
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from torch_xla_triton.runtime import backend, discovery, libraries, options
from torch_xla_triton.runtime.libraries import Versions
from torch_xla_triton.xla import proto

PLUGIN = discovery.PluginFile("jax-cuda12-pjrt", "0.11.2", Path("/a/b/c/plugin.so"))


@pytest.mark.parametrize(
    ("versions", "message"),
    [(Versions(91000, 120804), "cuDNN 9.10.0"), (Versions(91002, 120001), "cuBLAS 12.0.1")],
)
def test_old_libraries_are_refused(versions, message):
    with pytest.raises(RuntimeError, match=f"{message} is too old"):
        libraries.check(versions, [90])


@pytest.mark.parametrize(
    ("cublas", "capability", "is_unsafe"),
    [(120804, 100, True), (130100, 103, True), (130200, 100, False), (120804, 120, False)],
)
def test_cublas_that_corrupts_other_kernels(cublas, capability, is_unsafe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        libraries.check(Versions(91002, cublas), [90, capability])
    assert ["silently corrupt" in str(warning.message) for warning in caught] == [True] * is_unsafe


def test_one_kernel_at_a_time_overrides_the_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT")
    overrides = proto.CompileOptions.FromString(options.compile_options("gpu", True)).overrides
    texts = {entry.name: entry.value.text for entry in overrides}
    assert texts["xla_gpu_command_buffer_scheduling_mode"] == "SERIALIZE"
    assert texts["xla_gpu_disable_async_collectives"] == "ALLCOLLECTIVES"


@pytest.mark.parametrize(
    ("cudnn", "capabilities"), [(91002, [90, 100, 120]), (91100, [90, 100, 103, 120]), (0, [])]
)
def test_where_attention_may_use_cudnn(cudnn, capabilities):
    versions = Versions(cudnn, 120804)
    assert [c for c in range(80, 140) if libraries.has_cudnn_attention(versions, c)] == capabilities


def test_an_upgrade_changes_the_key_of_the_cache(monkeypatch):
    packages, keys = {}, set()

    def version(name):
        if name not in packages:
            raise metadata.PackageNotFoundError(name)
        return packages[name]

    monkeypatch.setattr(metadata, "version", version)
    for loaded in Versions(91002, 120804), Versions(91100, 120804), Versions(91100, 120901):
        monkeypatch.setattr(libraries, "versions", lambda _, loaded=loaded: loaded)
        keys.add(libraries.describe(PLUGIN))
    for name in "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink":
        packages[name] = "13.0"
        keys.add(libraries.describe(PLUGIN))
    assert len(keys) == 5


def test_a_gpu_that_tritons_ptxas_lacks_takes_the_extras(monkeypatch, tmp_path):
    def ptxas(name, known):
        (tmp_path / name).write_text(f"#!/bin/sh\necho \"'sm_{known}a'\"")
        (tmp_path / name).chmod(0o755)
        return SimpleNamespace(path=str(tmp_path / name))

    own, extra = ptxas("own", 100), ptxas("extra", 103)
    monkeypatch.setattr(triton.knobs, "nvidia", knobs := SimpleNamespace(ptxas=own))
    monkeypatch.setattr(discovery, "installed", lambda *_: extra)
    libraries.choose_assembler(100)
    with pytest.warns(UserWarning, match="No ptxas here knows compute capability 12.1"):
        libraries.choose_assembler(121)
    assert knobs.ptxas is own
    libraries.choose_assembler(103)
    assert knobs.ptxas == extra.path


@pytest.mark.gpu
def test_the_versions_are_those_in_use():
    found = libraries.versions(backend.current().file)
    assert found.cublas >= 120100 and found.cudnn >= 91001
    if torch.version.cuda:
        assert found.cudnn == torch.backends.cudnn.version()
