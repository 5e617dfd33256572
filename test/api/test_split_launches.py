"""A launch follows its shards: on four host devices, or on the GPUs that there are."""

import pytest
from report import reports_of

from torch_xla_triton.runtime import backend

GPUS = len(backend.current().gpus)
pytestmark = pytest.mark.skipif(GPUS not in (0, 2, 4, 8), reason="needs 2, 4 or 8 GPUs")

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


@pytest.fixture(scope="module")
def report(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    flags = f"--xla_dump_to={folder} --xla_dump_hlo_as_text"
    checks = " ".join(SAMPLE + SWEEP * request.config.getoption("--sweeps"))
    variables = {"CPU_NUM_DEVICES": "4", "XLA_FLAGS": flags, "CHECKS": checks}
    return reports_of("split_launches_program.py", folder, **variables)[0]


@pytest.mark.parametrize(
    "check", [*SAMPLE, *(pytest.param(name, marks=pytest.mark.sweep) for name in SWEEP)]
)
def test_split_launches(report, check):
    assert report[check] is None, report[check]
