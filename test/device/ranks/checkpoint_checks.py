"""Resumes sharded training from the checkpoint of earlier ranks, and leaves the next."""

import os
from pathlib import Path

import torch.distributed.checkpoint as dcp
from rank_data import SIZE
from sharded_model import Model, adamw, assert_same_losses, losses_of_one_process, sharded, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

FOLDER = Path(os.environ["REPORTS"]).parent / "checkpoints"
STEPS = 2


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def resumes_and_saves():
    start = max((int(path.name) for path in FOLDER.glob("*")), default=0)
    model = sharded(Model(seed=start))
    optimizer = adamw(model)
    if start:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=FOLDER / str(start))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    end = start + STEPS
    losses = train(model, optimizer, range(start, end))
    assert_same_losses(losses, losses_of_one_process(end)[start:])
    for weight in model.parameters():
        for tensor in (weight, optimizer.state[weight]["exp_avg_sq"]):
            assert tensor.to_local().is_xla and len(tensor.to_local()) <= -(-len(weight) // SIZE)
    dcp.save(state_of(model, optimizer), checkpoint_id=FOLDER / str(end))


CHECKS = [resumes_and_saves]
