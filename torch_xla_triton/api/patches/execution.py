"""How graphs are run, and what happens when one cannot be."""

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.ops import normalization
from torch_xla_triton.patching import leave_uncompiled
from torch_xla_triton.runtime import execution
from torch_xla_triton.steps import recovery, training_steps
from torch_xla_triton.xla import xlac


def install() -> None:
    execution.install(recovery.recover)
    for name in xlac.SYNCS:
        wrap(xlac.BINDINGS, name, execution.sync_by_our_rules)
        wrap(xlac.BINDINGS, name, training_steps.forget_after)
    for name in xlac.READS:
        wrap(xlac.BINDINGS, name, execution.compute_first)
    dispatch.wrap("native_batch_norm", "Functionalize", normalization.write_statistics)
    wrap(torch.autograd, "_engine_run_backward", training_steps.note_backward)
    register_optimizer_step_pre_hook(leave_uncompiled(training_steps.before_optimizer))
    register_optimizer_step_post_hook(leave_uncompiled(training_steps.after_optimizer))
    for scheduler in training_steps.SCHEDULERS:
        wrap(scheduler, "step", training_steps.note_scheduler)
