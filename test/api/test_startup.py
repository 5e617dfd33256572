"""Starting the device, each case in a process of its own."""

import importlib.util
import subprocess
import sys

import pytest

import torch_xla_triton


def test_init_again(on_gpu):
    running, other = ("gpu", "host") if on_gpu else ("host", "gpu")
    torch_xla_triton.init()
    torch_xla_triton.init(f" {running.upper()} ")
    with pytest.raises(RuntimeError, match=f"came after the {running} back end had started"):
        torch_xla_triton.init(other)
    with pytest.raises(ValueError, match="backend must be 'auto', 'gpu' or 'host', not 'tpu'"):
        torch_xla_triton.init("tpu")


def test_importing_starts_nothing_so_a_fork_can_launch(run_program, on_gpu):
    process = run_program(
        """
        import os, sys, torch, torch_xla, torch_xla_triton, triton
        from support import affine, xla

        tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 4)], key=[])(affine)
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        assert not any("/dev/nvidia" in line for line in open("/proc/self/maps"))
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        torch_xla_triton.init()
        torch_xla_triton.init()
        x = xla([1.0, 2.0])
        tuned[(1,)](x, x, 1, 1.0, 2)
        print(x.tolist())
        """,
        PJRT_DEVICE=None,
    )
    assert process.stdout.strip() == "[2.0, 3.0]"
    assert process.stderr.count("using the host back end") == (0 if on_gpu else 1)
    assert "PJRT_DEVICE=" not in process.stderr


def test_importing_does_not_ask_the_driver_and_a_default_device_is_reported(run_program):
    process = run_program(
        """
        import os, torch
        asked = []
        torch._C._cuda_getDeviceCount = lambda: asked.append(True) or 0
        torch.cuda._device_count_nvml = lambda: 1
        import torch_xla
        print(asked, "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ)
        torch.cuda._cached_device_count = None
        print(torch.ones(1, device="xla").item())
        """,
        PJRT_DEVICE=None,
        PYTORCH_NVML_BASED_CUDA_CHECK=None,
    )
    assert process.stdout.split() == ["[]", "False", "1.0"]
    assert "XLA ran on the CPU. To use a GPU, call" in process.stderr


def test_only_the_host_back_end_imports_the_interpreter(run_program, on_gpu):
    process = run_program(
        """
        import sys
        from torch_xla_triton import init, ops, replay, triton_call
        print("torch_xla_triton.host" in sys.modules)
        init()
        from support import affine, xla
        affine[(1,)](x := xla([1.0]), x, 2.0, 1.0, 1, BLOCK=2)
        print(x.item(), "torch_xla_triton.host" in sys.modules)
        """
    )
    assert process.stdout.split() == ["False", "3.0", str(not on_gpu)]


def test_other_devices_are_left_alone_and_a_late_init_is_refused(run_program):
    process = run_program(
        """
        import sys, torch
        empty = torch.empty
        import torch_xla
        print((torch.ones(1, device="xla") + 1).item(), torch_xla.runtime.device_type())
        print(torch.empty is empty, "torch_xla_triton._C" in sys.modules)
        import torch_xla_triton
        torch_xla_triton.init()
        """,
        check=False,
        PJRT_DEVICE="CPU",
    )
    assert process.stdout.split() == ["2.0", "CPU", "True", "False"]
    assert "Call torch_xla_triton.init() before the first XLA tensor" in process.stderr


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("CUDA", marks=pytest.mark.gpu),
        pytest.param(" gpu", marks=pytest.mark.gpu),
        pytest.param("host", marks=pytest.mark.host),
    ],
)
def test_the_variable_alone_starts_the_device(run_program, device):
    process = run_program(
        """
        import torch, torch_xla
        from support import affine, xla

        x = xla([1.0, 2.0])
        affine[(1,)](x, x, 2.0, 1.0, 2, BLOCK=2)
        print(torch_xla.runtime.device_type(), x.tolist())
        if torch_xla.runtime.device_type() != "HOST":
            print(torch_xla.core.xla_model.get_memory_info()["bytes_limit"] < 4e9)
        """,
        PJRT_DEVICE=device,
        PJRT_ALLOCATOR_FRACTION=" 0.01",
    )
    assert process.stdout.startswith(f"{device.strip().upper()} [3.0, 5.0]")
    assert "False" not in process.stdout


def test_a_device_that_cannot_start_raises_on_every_use(run_program):
    process = run_program(
        """
        import torch, torch_xla
        for _ in range(2):
            try:
                torch.ones(1, device="xla")
            except RuntimeError as error:
                print(error)
        """,
        PJRT_DEVICE="GPU",
        CUDA_VISIBLE_DEVICES="",
    )
    assert process.stdout.count("No NVIDIA GPU can be seen") == 2


def test_variables_that_change_xlas_types(run_program):
    process = run_program(
        """
        import torch, torch_xla_triton
        torch_xla_triton.init()
        from support import affine, xla

        for dtype in torch.float32, torch.int64, torch.int32:
            x = xla([1, 2, 3, 4], dtype)
            try:
                for shift in 2, 3:
                    affine[(1,)](x, x, 1, shift, 4, BLOCK=4)
                print(x.tolist())
            except TypeError as error:
                print(error)
        """,
        XLA_USE_BF16="1",
        XLA_USE_32BIT_LONG="1",
    )
    assert "'affine': argument 'x' is torch.float32, but XLA_USE_BF16" in process.stdout
    assert "'affine': argument 'x' is torch.int64, but XLA_USE_32BIT_LONG" in process.stdout
    assert "[6, 7, 8, 9]" in process.stdout


def test_the_gpus_compile_options_reach_xla(run_program, tmp_path):
    run_program(
        """
        import torch, torch_xla_triton
        from torch_xla_triton.runtime import options
        for_the_gpu = options.compile_options("gpu")
        options.compile_options = lambda *_: for_the_gpu
        torch_xla_triton.init()
        assert (torch.ones(2, device="xla") + 1).tolist() == [2, 2]
        """,
        XLA_FLAGS=f"--xla_dump_to={tmp_path} --xla_gpu_enable_dynamic_slice_fusion=true",
    )
    dumped = "".join(path.read_text() for path in tmp_path.glob("*debug_options*"))
    assert "xla_gpu_command_buffer_scheduling_mode: SERIALIZE" in dumped
    assert "xla_gpu_enable_dynamic_slice_fusion: true" not in dumped


@pytest.mark.subprocess
def test_the_self_check(on_gpu):
    process = subprocess.run(
        [sys.executable, "-m", "torch_xla_triton"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"back end          {'gpu' if on_gpu else 'host'}" in process.stdout
    assert "its result is right" in process.stdout


@pytest.mark.subprocess
def test_the_self_check_gives_the_remedy(monkeypatch):
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "1")
    process = subprocess.run(
        [sys.executable, "-m", "torch_xla_triton"], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "unset XLA_DISABLE_FUNCTIONALIZATION" in process.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("jax_first", [True, False])
@pytest.mark.parametrize("package", ["jax", "jax_triton"])
def test_jax_keeps_working_on_the_same_plugin(run_program, package, jax_first):
    """jax-triton 0.3.1 needs Triton 3.6, which is newer than the one that torch pins."""
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    process = run_program(
        f"""
        import os, jax, {package}, torch, torch_xla_triton
        os.environ.pop("TRITON_CACHE_DIR", None)  # jax-triton empties it, which breaks Triton.
        from support import copy, xla

        def use_jax():
            x = jax.numpy.arange(4.0) * 2
            assert x.device.platform == "gpu"
            if {package == "jax_triton"}:
                x = jax_triton.triton_call(x, kernel=copy_four, out_shape=x, grid=1)
            print(x.tolist())

        import triton
        @triton.jit
        def copy_four(x, out):
            copy(x, out, 4, 4)

        if {jax_first}:
            use_jax()
        torch_xla_triton.init()
        out = torch.empty(4, device="xla")
        copy_four[(1,)](xla([0.0, 1.0, 2.0, 3.0]) * 2, out)
        print(out.tolist())
        use_jax()
        """,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    assert process.stdout.splitlines() == ["[0.0, 2.0, 4.0, 6.0]"] * (2 + jax_first)
