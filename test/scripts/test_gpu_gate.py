"""scripts/gpu-gate, against a stand-in for nvidia-smi."""

import os
import subprocess
from pathlib import Path

import pytest

GATE = Path(__file__).parents[2] / "scripts" / "gpu-gate"


@pytest.fixture
def run_gate(tmp_path):
    def run(*lines, status=0):
        (tmp_path / "output").write_text("".join(f"{line}\n" for line in lines))
        nvidia_smi = tmp_path / "nvidia-smi"
        nvidia_smi.write_text(f"#!/bin/sh\ncat output\nexit {status}\n")
        nvidia_smi.chmod(0o755)
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run([GATE], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("gpus", "eligible", "reason"),
    [
        (["8.0, NVIDIA A100"], "true", "NVIDIA A100 has compute capability 8.0"),
        (["12.0, RTX 5090", "9.0, H100"], "true", "H100 has compute capability 9.0"),
        (["10.0, NVIDIA B200"], "true", "NVIDIA B200 has compute capability 10.0"),
        (["7.5, Tesla T4"], "false", "Tesla T4 has compute capability 7.5, and Triton needs 8.0"),
        (["10.0, B200", "7.0, V100"], "false", "V100 has compute capability 7.0"),
    ],
)
def test_the_oldest_gpu_decides(run_gate, gpus, eligible, reason):
    gate = run_gate(*gpus)
    assert gate.returncode == 0
    outputs = dict(line.split("=", 1) for line in gate.stdout.splitlines())
    assert outputs["eligible"] == eligible
    assert outputs["reason"].startswith(reason)


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["Failed to initialize NVML: Driver/library version mismatch"], 18),
        (["No devices were found"], 6),
        (["9.0, H100", "[N/A], H100"], 0),
        ([""], 0),
    ],
)
def test_an_unreadable_gpu_fails_instead_of_skipping(run_gate, lines, status):
    gate = run_gate(*lines, status=status)
    assert gate.returncode == 1
    assert gate.stdout == ""
    assert "Cannot read the compute capability" in gate.stderr
    assert lines[-1] in gate.stderr
