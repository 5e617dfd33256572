"""Starts ranks on this machine, over loopback.

With a GPU for each rank, they take one each. With fewer, they share the first and pose as machines
with one GPU each: NCCL refuses two ranks on one GPU unless their host ids differ.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).parent
SECONDS = 240


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [str(listener.getsockname()[1]) for listener in listeners]


def start_ranks(start, subjects, folder, size=2, gpus=0, program=FOLDER / "rank_program.py"):
    """rank_program.py names the ways to `start`."""
    port, coordinator_port = free_ports(2)
    paths = [FOLDER.parents[1], FOLDER.parents[1] / "api", os.environ.get("PYTHONPATH", "")]
    common = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "REPORTS": str(folder),
        "PYTHONFAULTHANDLER": "1",
        "CPU_NUM_DEVICES": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    processes = []
    for rank in range(size):
        variables, command = dict(common), [sys.executable]
        if 0 < gpus < size:
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            variables |= {"CUDA_VISIBLE_DEVICES": first, "NCCL_HOSTID": f"machine{rank}"}
            variables |= {f"NCCL_{link}_DISABLE": "1" for link in ("IB", "P2P", "SHM")}
            variables["NCCL_NVLS_ENABLE"] = "0"
        if start in ("torchrun", "accelerate"):
            command += _launcher(start, rank, size, port)
            variables["XLA_COORDINATOR_PORT"] = coordinator_port
            if gpus >= size:
                visible = os.environ.get("CUDA_VISIBLE_DEVICES")
                variables["CUDA_VISIBLE_DEVICES"] = (
                    visible.split(",")[rank] if visible else str(rank)
                )
        elif start.startswith("variables"):
            variables |= {"RANK": str(rank), "WORLD_SIZE": str(size)}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables["XLA_COORDINATOR_PORT"] = coordinator_port
        elif start == "srun":
            variables |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
            variables["SLURM_STEP_NUM_TASKS"] = str(size)
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        command += [program, start, str(rank), str(size), port, *subjects]
        with open(folder / f"{rank}.log", "w") as log:
            processes.append(
                subprocess.Popen(
                    command, env=variables, stdout=log, stderr=log, start_new_session=True
                )
            )
    return processes


def _launcher(name, rank, size, port):
    """Each rank poses as a machine."""
    if name == "torchrun":
        return [
            *("-m", "torch.distributed.run", f"--nnodes={size}", f"--node-rank={rank}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}"),
        ]
    return [
        *("-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={size}"),
        *(f"--num_machines={size}", f"--machine_rank={rank}", "--same_network"),
        *("--main_process_ip=127.0.0.1", f"--main_process_port={port}"),
    ]


def reports_of_ranks(start, subjects, folder, size=2, gpus=0, **options):
    processes = start_ranks(start, subjects, folder, size, gpus, **options)
    wait_until(processes, lambda codes: any(codes) or None not in codes)
    logs = "\n".join(file.read_text() for file in sorted(folder.glob("*.log")))
    codes = [process.returncode for process in processes]
    assert not any(codes), f"{logs}\nThe ranks ended with {codes}."
    return [json.loads((folder / f"{rank}.report").read_text()) for rank in range(size)]


def wait_until(processes, is_over):
    """`is_over` takes their exit codes. Ends those that still run then."""
    deadline = time.monotonic() + SECONDS
    try:
        while time.monotonic() < deadline:
            if is_over([process.poll() for process in processes]):
                break
            time.sleep(0.2)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()
