"""A launch follows its shards: on four host devices, several GPUs, or ranks that share one."""

import pytest
from device.ranks.launcher import reports_of_ranks
from report import FOLDER, reports_of

from torch_xla_triton.runtime import backend

GPUS = len(backend.current().gpus)
PROGRAM = FOLDER / "split_launches_program.py"

SAMPLE = [
    "global_meanings",
    "inferred_and_in_place",
    "beside_sharded_weights",
    "programs_that_cross_shards",
    "shards_that_do_not_line_up",
    "beside_shard_map",
]
SWEEP = [
    "atomics_within_a_shard",
    "other_meshes_and_layouts",
    "scalars_that_change",
    "compiled",
    "in_a_loop",
    "table_of_pointers",
    "ligers_llama",
    "ligers_llama_compiled",
]


@pytest.fixture(
    scope="module",
    params=[None] if GPUS in (0, 2, 4, 8) else [2, pytest.param(4, marks=pytest.mark.sweep)],
    ids=lambda ranks: f"{ranks} ranks" if ranks else "one process",
)
def reports(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHECKS", " ".join(SAMPLE + SWEEP * request.config.getoption("--sweeps")))
        if request.param is None:
            return reports_of(PROGRAM, folder, CPU_NUM_DEVICES="4")
        return reports_of_ranks("variables", [], folder, request.param, gpus=1, program=PROGRAM)


@pytest.mark.parametrize(
    "check", [*SAMPLE, *(pytest.param(name, marks=pytest.mark.sweep) for name in SWEEP)]
)
def test_split_launches(reports, check):
    assert reports
    for report in reports:
        assert report[check] is None, report[check]
