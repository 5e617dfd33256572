"""Counters, explanations, profiles and the kernel's own output."""

import pytest
import torch
import torch_xla.debug.metrics as metrics
import triton
import triton.language as tl
from support import counter, over


def make_kernel():
    @triton.jit
    def observed(out, value, n, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), value, tl.arange(0, BLOCK) < n)

    return observed


def test_counters():
    kernel, names = (
        make_kernel(),
        ("TritonLaunches", "TritonLaunchLowerings", "TritonKernelCompilations"),
    )
    before = list(map(counter, names))
    out = torch.zeros(5, device="xla")
    for _ in range(3):
        over(kernel, out, out, 2.0, block=8)
    assert [counter(name) - start for name, start in zip(names, before, strict=True)] == [3, 1, 1]
    assert "Counter: TritonLaunches" in metrics.metrics_report()


def test_a_new_graph_is_explained(monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    kernel, out = make_kernel(), torch.zeros(7, device="xla")
    kernel[(1,)](out, 2.0, 7, BLOCK=16)
    for grid, value, block, change in [
        (2, 2.0, 16, "grid: (1, 1, 1) -> (2, 1, 1)"),
        (2, 2.0, 32, "BLOCK: 16 -> 32"),
        (2, 3.0, 32, "value: fp32 bits 0x40000000 -> fp32 given at run time"),
    ]:
        capsys.readouterr()
        kernel[(grid,)](out, value, 7, BLOCK=block)
        assert capsys.readouterr().err.endswith(f"kernel 'observed' needs a new graph. {change}\n")


def test_prints_and_names_in_dumps_and_profiles(run_program, tmp_path, on_gpu):
    process = run_program(
        f"""
        import torch, torch_xla, torch_xla_triton, triton, triton.language as tl
        import torch_xla.debug.profiler as profiler
        torch_xla_triton.init()

        @triton.jit
        def announce(x):
            tl.device_print("announced", tl.load(x))

        def run(value):
            announce[(1,)](torch.tensor([value], dtype=torch.int32).to("xla") + 1, num_warps=1)

        run(10)
        torch_xla.sync()
        profiler.start_trace({str(tmp_path / "profile")!r})
        run(4000)
        torch_xla.sync()
        torch_xla.core.xla_model.wait_device_ops()
        profiler.stop_trace()
        run(7000)  # Still pending at exit.
        """,
        XLA_FLAGS=f"--xla_dump_to={tmp_path / 'hlo'}",
    )
    assert "announced" in process.stdout and "4001" in process.stdout and "7001" in process.stdout
    assert any(
        "%announce" in dump.read_text() for dump in tmp_path.glob("hlo/*after_optimizations.txt")
    )
    if on_gpu:  # The host plugin has no profiler.
        assert any(
            b"announce" in trace.read_bytes() for trace in tmp_path.glob("profile/**/*.xplane.pb")
        )


def test_a_failed_device_assertion(run_program):
    process = run_program(
        """
        import torch, torch_xla, torch_xla_triton, triton, triton.language as tl
        torch_xla_triton.init()

        @triton.jit(debug=True)
        def require_positive(x):
            tl.device_assert(tl.load(x) > 0, "must be positive")

        for value in 1.0, -1.0:
            x = torch.tensor([value]).to("xla")
            require_positive[(1,)](x)
            torch_xla.sync(wait=True)
            print("survived", (x * 2).item())
        """,
        check=False,
    )
    assert process.returncode == 1, process.stderr
    assert "survived 2.0" in process.stdout and "survived -2.0" not in process.stdout
    assert "must be positive" in process.stdout + process.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("blocking", "advice"), [("0", "CUDA_LAUNCH_BLOCKING=1"), ("1", "'wild' failed")]
)
def test_an_illegal_address(run_program, blocking, advice):
    process = run_program(
        """
        import torch, torch_xla, torch_xla_triton, triton, triton.language as tl
        torch_xla_triton.init()

        @triton.jit
        def wild(out, offset):
            tl.store(out + offset, 1)

        out = torch.zeros(4, device="xla")
        wild[(1,)](out, 1 << 44)
        print(out.cpu())
        """,
        check=False,
        CUDA_LAUNCH_BLOCKING=blocking,
    )
    assert process.returncode == 1 and advice in process.stderr, process.stderr
