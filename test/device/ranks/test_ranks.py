"""Values of collectives between processes: through NCCL on GPUs, and through Gloo on the host."""

import pytest
from launcher import reports_of_ranks

from torch_xla_triton.runtime import backend

GPUS = len(backend.current().gpus)
pytestmark = pytest.mark.subprocess
slow = pytest.mark.gpu if GPUS else pytest.mark.sweep


def check(start, subjects, folder, size=2):
    for rank, report in enumerate(reports_of_ranks(start, subjects, folder, size, GPUS)):
        failures = [f"rank {rank}, {name}: {trace}" for name, trace in report.items() if trace]
        assert report and not failures, "\n".join(failures)


def test_collectives_and_ddp(tmp_path):
    subjects = ["basic_checks", "collective_checks", "subgroup_checks", "ddp_checks"]
    check("variables", subjects, tmp_path)


@slow
@pytest.mark.parametrize(
    "start",
    [
        *("torchrun", "tcp", "file", "xla", "xla, no init", "gloo", "tcp, XLA first"),
        *("variables, XLA first", "variables, group before init", "variables, no group"),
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


@pytest.mark.gpu
def test_xla_model_and_accelerate(tmp_path):
    check("torchrun", ["xla_model_checks"], tmp_path)
