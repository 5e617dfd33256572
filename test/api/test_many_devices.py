"""SPMD and replicas: on several host devices, or on the GPUs that there are."""

import socket

import pytest
from report import reports_of

from torch_xla_triton.runtime import backend

GPUS = len(backend.current().gpus)


@pytest.fixture(scope="module")
def spmd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spmd")
    flags = f"--xla_dump_to={folder} --xla_dump_hlo_as_text"
    (report,) = reports_of("spmd_program.py", folder, CPU_NUM_DEVICES="4", XLA_FLAGS=flags)
    assert report["devices"] == (GPUS or 4)
    return report


@pytest.mark.parametrize(
    "check",
    [
        "sharded_operand",
        "sharded_operand_in_place",
        "changing_scalar",
        "local_shards",
        "local_shards_with_gradients",
        "replicated_weight",
        "two_axes",
        "output_without_input",
        "writing_a_shard",
        "compiled",
        "compiled_training",
        "training_without_syncs",
        "fully_sharded_weights",
        "compiled_shard_map",
        "tensor_from_outside",
        "copy_of_an_uneven_tensor",
        "refusals",
        "index_out_of_range",
        "unevenly_sharded_indices",
        "annotated_attention",
        "attention_whose_sharding_is_inferred",
        "attention_with_a_shared_bias",
    ],
)
def test_spmd(spmd, check):
    assert spmd[check] is None, spmd[check]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.fixture(scope="module", params=["launch", "torchrun"])
def replicas(request, tmp_path_factory):
    port, launcher = free_port(), []
    if request.param == "torchrun":
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={GPUS or 1}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    reports = reports_of(
        "replicas_program.py",
        tmp_path_factory.mktemp("replicas"),
        launcher,
        CPU_NUM_DEVICES="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=port,
        XLA_ALWAYS_ALLREDUCE="1",  # Or a world of one would leave collectives out.
    )
    world_size = GPUS or 1
    assert [report["world_size"] for report in reports] == [world_size] * world_size
    return reports


@pytest.mark.parametrize(
    "check", ["own_device", "optimizer_step", "ddp", "fsdp", "slice_of_an_all_reduced_product"]
)
def test_replicas(replicas, check):
    for report in replicas:
        assert report[check] is None, report[check]


@pytest.mark.host
def test_launch_runs_kernels_on_a_thread_for_each_device(tmp_path):
    reports = reports_of("replicas_program.py", tmp_path, CPU_NUM_DEVICES="2")
    assert reports == [{"world_size": 2, "own_device": None}] * 2
