"""Values of collectives between processes: through NCCL on GPUs, and through Gloo on the host."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launcher import reports_of_ranks, start_ranks, wait_until
from torch.distributed.rendezvous import _rendezvous_handlers

from torch_xla_triton.api import entry_points
from torch_xla_triton.device.ranks import world
from torch_xla_triton.runtime import backend

GPUS = len(backend.current().gpus)
pytestmark = pytest.mark.subprocess
slow = pytest.mark.gpu if GPUS else pytest.mark.sweep


def check(start, subjects, folder, size=2):
    folder.mkdir(exist_ok=True)
    for rank, report in enumerate(reports_of_ranks(start, subjects, folder, size, GPUS)):
        failures = [f"rank {rank}, {name}: {trace}" for name, trace in report.items() if trace]
        assert report and not failures, "\n".join(failures)


def test_collectives_ddp_accelerate_and_sharding(tmp_path):
    subjects = ["basic_checks", "collective_checks", "subgroup_checks", "ddp_checks"]
    check("variables", [*subjects, "accelerate_checks", "checkpoint_checks"], tmp_path / "ranks")


def test_a_plugin_that_is_made_after_the_start_keeps_our_rendezvous():
    (entry_points.GpuPlugin if GPUS else entry_points.HostPlugin)()
    assert _rendezvous_handlers["xla"] is world.rendezvous


@slow
@pytest.mark.parametrize(
    "start",
    [
        *("torchrun", "tcp", "file", "xla", "xla, no init", "gloo", "tcp, XLA first"),
        *("variables, XLA first", "variables, group before init", "variables, no group", "srun"),
    ],
)
def test_ways_to_start(start, tmp_path):
    check(start, ["basic_checks"], tmp_path)


@slow
def test_the_other_options_of_ddp(tmp_path):
    check("file", ["ddp_option_checks"], tmp_path)


@slow
def test_four_ranks(tmp_path):
    check("tcp", ["basic_checks", "collective_checks", "subgroup_checks"], tmp_path, size=4)


@slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("subject", ["dtensor_checks", "fully_shard_checks"])
def test_sharded_tensors(subject, size, tmp_path):
    check("tcp", [subject], tmp_path, size)


@slow
def test_a_checkpoint_resumes_on_another_number_of_ranks(tmp_path):
    for run, size in enumerate([2, 4, 1]):
        check("tcp", ["checkpoint_checks"], tmp_path / str(run), size)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3


@slow
@pytest.mark.parametrize(("start", "size"), [("accelerate", 2), ("variables, no group", 4)])
def test_accelerate_and_trainer(start, size, tmp_path):
    check(start, ["accelerate_checks", "trainer_checks"], tmp_path, size)


@slow
@pytest.mark.parametrize(
    ("failure", "failing"), [("dies", 1), ("raises", 1), ("raises", 0), ("stays away", 1)]
)
def test_a_rank_that_fails_stops_the_other(failure, failing, tmp_path, monkeypatch):
    monkeypatch.setenv("FAILURE", f"{failing} {failure}")
    processes, other = start_ranks("tcp", ["failure_checks"], tmp_path, gpus=GPUS), 1 - failing
    wait_until(processes, lambda codes: codes[other] is not None)
    log = (tmp_path / f"{other}.log").read_text()
    assert "step 1 is done" in log and "step 2 is done" not in log, log
    assert processes[other].returncode not in (0, -signal.SIGTERM), log
    assert re.search("by peer|Timed out|group's timeout|coordinat", log), log


@slow
def test_a_graph_that_never_ends_stops_its_rank():
    program = Path(__file__).with_name("endless_program.py")
    process = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=240)
    assert process.returncode == 1 and process.stdout == "idle for a while: 8\n", process.stderr
    assert "has not finished within the process group's timeout" in process.stderr


@pytest.mark.gpu
def test_xla_model_and_accelerate(tmp_path):
    check("torchrun", ["xla_model_checks"], tmp_path)
