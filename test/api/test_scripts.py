"""`python -m torch_xla_triton script.py`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.subprocess

SCRIPTS = Path(__file__).with_name("cuda_scripts")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SCRIPTS, tmp_path / "my scripts"))


def launch(*arguments, before=(), cwd=None):
    command = [sys.executable, *before, "-m", "torch_xla_triton", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)


def test_a_script_runs_as_under_python(folder):
    script = folder / "one_device.py"
    process = launch(script, "-m", "two words", "--help")
    report = process.stderr.partition("Traceback (most recent call last):\n")[2].splitlines()
    assert report[1:] == ['    raise KeyError("the end")', "KeyError: 'the end'"], process.stderr
    assert report[0].startswith(f'  File "{script}"') and process.returncode == 1
    assert process.stdout == f"['-m', 'two words', '--help'] __main__ None True {folder}\n"


@pytest.mark.parametrize("arguments", [["missing.py"], ["-m"], ["gpu", "host"]])
def test_bad_arguments(arguments):
    process = launch(*arguments)
    assert process.returncode == 2 and "Usage" in process.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("arguments", [["ranks.py"], ["-m", "ranks"]])
def test_spawned_ranks(folder, tmp_path, arguments, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "HOST")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    process = launch(*arguments, tmp_path / "store", cwd=folder)
    assert (process.returncode, process.stdout.count("total 3.0")) == (7, 2), process.stderr


@pytest.mark.sweep
def test_ranks_of_torchrun(folder, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "HOST")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    process = launch(folder / "ranks.py", before=torchrun.split())
    assert (process.returncode, process.stdout.count("total 3.0")) == (0, 2), process.stderr
