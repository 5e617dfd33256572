"""One rank: `rank_program.py START RANK SIZE PORT SUBJECT...`. Each subject is a file of checks."""

import importlib
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch_xla.distributed.xla_backend  # noqa: F401
from report import run_checks

import torch_xla_triton

start, rank, size, port, *subjects = sys.argv[1:]
explicit = {"rank": int(rank), "world_size": int(size)}
file = f"file://{os.environ['REPORTS']}/store"


def make_group(backend="xla", **options):
    dist.init_process_group(backend, timeout=timedelta(seconds=90), **options)


if start == "variables, group before init":
    make_group()
if start != "xla, no init":
    torch_xla_triton.init()
if start.endswith("XLA first"):
    assert torch.ones(2, device="xla").sum().item() == 2

if start in ("torchrun", "srun"):
    make_group(init_method="xla://")
elif start in ("variables", "variables, XLA first"):
    make_group(init_method="env://")
elif start in ("tcp", "tcp, XLA first"):
    make_group(init_method=f"tcp://127.0.0.1:{port}", **explicit)
elif start == "file":
    make_group(init_method=file, **explicit)
elif start in ("xla", "xla, no init"):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    make_group(init_method="xla://", **explicit)
elif start == "gloo":
    make_group("gloo", init_method=file, **explicit)
else:
    assert start in ("variables, group before init", "variables, no group", "accelerate"), start

checks = [check for subject in subjects for check in importlib.import_module(subject).CHECKS]
run_checks(checks, rank)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
if rank != "0":
    time.sleep(2)  # The end of rank 0, which holds XLA's coordinator, must not abort the others.
