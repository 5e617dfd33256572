"""Autotuners around a launch whose sizes change. As in Inductor, the first sizes choose for all."""

import copy
from typing import Any

import triton
from triton.runtime import Autotuner
from triton.runtime.autotuner import Heuristics


def suits_all_sizes(kernel: Any) -> bool:
    """Whether a config that was chosen for some sizes is sure to be valid for the others."""
    while not isinstance(kernel, triton.JITFunction):
        is_known = type(kernel).run in (Autotuner.run, Heuristics.run)
        if not is_known or getattr(kernel, "early_config_prune", None):
            return False
        kernel = kernel.fn
    return True


def with_last_configs(kernel: Any) -> Any:
    """A copy in which each autotuner has only its last config, and so needs no key."""
    if isinstance(kernel, triton.JITFunction):
        return kernel
    kernel = copy.copy(kernel)
    kernel.fn = with_last_configs(kernel.fn)
    if isinstance(kernel, Autotuner):
        kernel.configs = [kernel.best_config]
    return kernel
