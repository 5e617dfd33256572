"""Choosing a GPU, a plugin and the client's options, on machines that the tests make up."""

import ctypes
import os
import subprocess
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torch_xla_triton import _C
from torch_xla_triton.runtime import backend, discovery, options
from torch_xla_triton.xla import proto, xlac

CHECKOUT = Path(__file__).parents[2]
SETTINGS = ("PJRT_ALLOCATOR_", "PJRT_LOCAL_", "LOCAL_", "RANK", "WORLD_SIZE", "GPU_NUM_DEVICES")
SETTINGS += ("SLURM_",)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the GPUs, the driver, torch's CUDA, the installed plugins and the environment."""
    for name in [name for name in os.environ if name.startswith(SETTINGS)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(discovery, "_KERNEL_MODULE_GPUS", tmp_path / "gpus")

    def describe(gpus=(90,), driver=13000, torch_cuda=None, plugins=(), **variables):
        devices = [
            SimpleNamespace(ordinal=ordinal, name="Fake GPU", capability=capability)
            for ordinal, capability in enumerate(gpus)
        ]
        versions = {f"jax-cuda{major}-pjrt": version for major, version in dict(plugins).items()}

        def distribution(package):
            if package not in versions:
                raise metadata.PackageNotFoundError(package)
            return SimpleNamespace(version=versions[package], locate_file=Path)

        monkeypatch.setattr(_C, "list_devices", lambda: devices)
        monkeypatch.setattr(_C, "driver_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(metadata, "distribution", distribution)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return describe


def plugins(*majors):
    return dict.fromkeys(majors, discovery.TESTED_CUDA_PLUGIN)


def test_auto_takes_the_host_only_without_a_gpu(machine, caplog):
    machine(gpus=[75])
    assert discovery.automatic_backend() == "gpu"
    assert not caplog.messages
    machine(gpus=[], driver=0)
    assert discovery.automatic_backend() == "host"
    assert "No NVIDIA GPU found" in caplog.text


def test_a_gpu_without_libcuda_is_an_error(machine, tmp_path):
    machine(gpus=[], driver=0)
    (tmp_path / "gpus" / "0000:01:00.0").mkdir(parents=True)
    with pytest.raises(RuntimeError, match=r"libcuda\.so\.1 cannot be loaded.*nvidia-smi"):
        discovery.automatic_backend()


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ([], "No NVIDIA GPU can be seen.*CUDA_VISIBLE_DEVICES"),
        ([70], r"GPU 0 \(Fake GPU\) has compute capability 7\.0.*needs 8\.0"),
        ([80, 75], r"GPU 1 \(Fake GPU\) has compute capability 7\.5.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_unusable_gpus_are_refused(machine, gpus, message):
    machine(gpus=gpus)
    with pytest.raises(RuntimeError, match=message):
        discovery.check_gpus()


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "installed", "chosen"),
    [
        (13000, None, (12, 13), 13),
        (13000, "13.0", (12, 13), 13),
        (13000, "12.8", (12, 13), 12),
        (13000, None, (12,), 12),
        (12080, None, (12, 13), 12),
        (14000, None, (13,), 13),
    ],
)
def test_the_plugin_follows_torch_and_the_driver(machine, driver, torch_cuda, installed, chosen):
    machine(driver=driver, torch_cuda=torch_cuda, plugins=plugins(*installed))
    plugin = discovery.cuda_plugin()
    assert plugin.package == f"jax-cuda{chosen}-pjrt"
    assert plugin.path == Path(f"jax_plugins/xla_cuda{chosen}/xla_cuda_plugin.so")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({}, r"no CUDA plugin.*\[cuda13\]"),
        ({"torch_cuda": "12.8"}, r"no CUDA plugin.*\[cuda12\]"),
        ({"driver": 12040}, r"no CUDA plugin.*\[cuda12\]"),
        ({"driver": 12080, "plugins": plugins(13)}, r"for CUDA 13.*for CUDA 12.*\[cuda12\]"),
        ({"driver": 11080, "plugins": plugins(12)}, "for CUDA 11: update it"),
        ({"plugins": {13: "0.7.1"}}, r"jax-cuda13-pjrt 0\.7\.1 is too old.*\[cuda13\]"),
    ],
)
def test_a_plugin_that_does_not_fit_gets_a_remedy(machine, description, message):
    machine(**description)
    with pytest.raises(RuntimeError, match=message):
        discovery.cuda_plugin()


def test_a_newer_plugin_is_used_with_a_warning(machine):
    machine(plugins={13: "0.100.0.dev1"})
    with pytest.warns(UserWarning, match="untested"):
        assert discovery.cuda_plugin().version == "0.100.0.dev1"


def test_a_missing_host_plugin_gets_a_remedy(machine):
    machine()
    with pytest.raises(RuntimeError, match="pip install xla-cpu-pjrt"):
        discovery.host_plugin()


@pytest.mark.parametrize(
    ("variable", "texts", "option", "value"),
    [
        ("PREALLOCATE", ["false", "False", "0", " OFF ", "no"], "preallocate", False),
        ("PREALLOCATE", ["true", "TRUE", "1", "yes", ""], "preallocate", True),
        ("CUDA_ASYNC", ["1", "True"], "allocator", "cuda_async"),
        ("CUDA_ASYNC", ["0", ""], "allocator", "default"),
        ("FRACTION", ["0.5", ".50", " 5e-1 "], "memory_fraction", 0.5),
        ("FRACTION", ["1"], "memory_fraction", 1.0),
        ("FRACTION", [""], "memory_fraction", 0.75),
    ],
)
def test_allocator_variables_as_people_type_them(machine, variable, texts, option, value):
    for text in texts:
        machine(**{f"PJRT_ALLOCATOR_{variable}": text})
        given = options.client_options("gpu")[option]
        # The plugin rejects an option of the wrong type.
        assert (given, type(given)) == (value, type(value))


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PJRT_ALLOCATOR_PREALLOCATE", "flase"),
        *(("PJRT_ALLOCATOR_FRACTION", text) for text in ["75", "75%", "0,5", "0", "-1", "nan"]),
        ("LOCAL_RANK", "-1"),
        ("WORLD_SIZE", "two"),
    ],
)
def test_a_bad_variable_is_named_with_its_value(machine, variable, text):
    machine(**{variable: text})
    with pytest.raises(ValueError, match=f"{variable} must be .*, not '{text}'"):
        options.client_options("gpu")


SRUN = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_PROCID": 6, "SLURM_LOCALID": 3}


@pytest.mark.parametrize(
    ("variables", "ordinals", "node", "nodes"),
    [
        ({}, [0, 1, 2, 3], 0, 1),
        ({"LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4, "RANK": 2, "WORLD_SIZE": 4}, [2], 2, 4),
        ({"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4, "RANK": 5, "WORLD_SIZE": 8}, [1], 5, 8),
        (
            {"LOCAL_WORLD_SIZE": 1, "RANK": 1, "WORLD_SIZE": 2, "XLA_USE_SPMD": 1},
            [0, 1, 2, 3],
            1,
            2,
        ),
        ({"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "RANK": 0, "WORLD_SIZE": 1}, [0], 0, 1),
        ({"PJRT_LOCAL_PROCESS_RANK": 0, "PJRT_LOCAL_PROCESS_COUNT": 1}, [0], 0, 1),
        ({"PJRT_LOCAL_PROCESS_RANK": 3, "PJRT_LOCAL_PROCESS_COUNT": 4}, [3], 3, 4),
        ({"LOCAL_RANK": 1, "RANK": 6, "WORLD_SIZE": 8}, [1], 6, 8),
        ({"RANK": 6, "WORLD_SIZE": 8}, [2], 6, 8),
        (SRUN, [3], 0, 1),
        (SRUN | {"RANK": 6, "WORLD_SIZE": 8}, [3], 6, 8),
        (SRUN | {"LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4, "RANK": 5, "WORLD_SIZE": 8}, [1], 5, 8),
        (SRUN | {"XLA_USE_SPMD": 1}, [0, 1, 2, 3], 0, 1),
    ],
    ids=[
        *("alone", "torchrun", "second host", "SPMD", "torchrun of one", "launch of one"),
        *("launch", "srun", "no local rank"),
        *("task of srun", "task with a rank", "torchrun in a task", "SPMD in a task"),
    ],
)
def test_ranks_map_to_gpus(machine, variables, ordinals, node, nodes):
    machine(gpus=[90] * 4, **variables)
    client = options.client_options("gpu")
    assert [gpu.ordinal for gpu in options.local_gpus()] == ordinals
    assert client.get("visible_devices", [0, 1, 2, 3]) == ordinals
    assert (client["node_id"], client["num_nodes"]) == (node, nodes)


def test_a_question_at_import_does_not_fix_the_gpus_before_the_rank(machine, monkeypatch):
    monkeypatch.setattr(xlac, "runtime_is_initialized", lambda: False)
    started = backend.Backend("gpu", None, None)
    machine(gpus=[90] * 4)
    assert len(started.gpus) == 4
    machine(gpus=[90] * 4, PJRT_LOCAL_PROCESS_RANK=2, PJRT_LOCAL_PROCESS_COUNT=4)
    assert [gpu.ordinal for gpu in started.gpus] == [2]


def test_each_rank_tunes_its_own_graphs(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    overrides = proto.CompileOptions.FromString(options.compile_options("gpu")).overrides
    (sharding,) = (entry.value for entry in overrides if entry.name == "xla_gpu_shard_autotuning")
    assert sharding.HasField("flag") and not sharding.flag


@pytest.mark.parametrize("major", [12, 13])
def test_nvrtc_is_loaded_for_cudnn(machine, monkeypatch, major):
    opened = []
    monkeypatch.setattr(ctypes, "CDLL", opened.append)
    machine(plugins=plugins(major))
    plugin = discovery.cuda_plugin()
    discovery.load_nvrtc(plugin)
    assert not opened
    monkeypatch.setattr(
        metadata, "distribution", lambda _: SimpleNamespace(version="1", locate_file=Path)
    )
    discovery.load_nvrtc(plugin)
    assert [Path(path).name for path in opened] == [f"libnvrtc.so.{major}"]


def test_more_ranks_than_gpus_is_an_error(machine):
    machine(gpus=[90, 90], LOCAL_RANK=2, LOCAL_WORLD_SIZE=3)
    with pytest.raises(RuntimeError, match="Local rank 2 needs a GPU of its own, but 2 can be"):
        options.client_options("gpu")


def test_launch_starts_a_process_for_each_gpu_unless_told_otherwise(machine):
    machine(gpus=[90] * 4)
    assert options.gpu_process_count() == 4
    machine(gpus=[90] * 4, GPU_NUM_DEVICES=2)
    assert options.gpu_process_count() == 2


def test_init_and_the_entry_point_report_what_the_driver_says(run_program, tmp_path):
    source, driver = CHECKOUT / "test/cpp/fake_cuda.cc", tmp_path / "libcuda.so.1"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{CHECKOUT}"]
    subprocess.run(["c++", *flags, source, "-o", driver], check=True)
    run_program(
        """
        import os

        import torch_xla_triton

        import pytest
        import torch
        import torch_xla

        for variables, message in [
            ({"FAILURE": "cuInit 999"}, "driver does not work: cuInit .* CUDA_ERROR_UNKNOWN"),
            ({"FAILURE": "", "VERSION": "11080"}, "driver is for CUDA 11"),
            ({"VERSION": "13000", "GPUS": "90 75"}, "Fake GPU 1.* compute capability 7.5"),
        ]:
            os.environ.update({f"FAKE_CUDA_{name}": text for name, text in variables.items()})
            with pytest.raises(RuntimeError, match=message):
                torch_xla_triton.init()

        # The second use of a device that failed to start is where torch_xla can abort.
        for _ in range(2):
            with pytest.raises(RuntimeError, match="compute capability 7.5"):
                torch.ones(1, device="xla")
        """,
        LD_PRELOAD=driver,
        PJRT_DEVICE="CUDA",
    )
