"""The layers in C++ that give XLA tensors CUDA's memory, and make them safe to read and share."""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.xla import xlac

_COPYING_A_LAYOUT = """
    _to_copy empty_like full_like ones_like zeros_like rand_like randn_like randint_like
    randint_like.low_dtype
"""


@registry.sweep(Stage.MEMORY)
def _imitate_memory() -> None:
    """XLA has only values. Views, allocations and reads here behave as CUDA's memory does.

    See Note [Views] and Note [Deferred values].
    """
    built_for = "{}.{}.".format(*_tensors.TORCH_VERSION)
    if not torch.__version__.startswith(built_for):
        raise RuntimeError(
            f"torch_xla_triton was built for torch {built_for}*, not {torch.__version__}."
        )
    _tensors.install_answers()
    _tensors.install_view_kernels()
    _tensors.install_empty_kernels()
    _tensors.install_read_kernels()
    # A CPU tensor is no wrapper, so its copy on XLA skips the layout's usual key.
    for name in _COPYING_A_LAYOUT.split():
        _tensors.follow_rule(name, "XLA", _tensors.Rule.LIKE_INPUT, [0])


@registry.sweep(Stage.KNOWN_VALUES)
def _answer_on_the_host() -> None:
    """A read that the host can answer need not wait for the device. See Note [Known values]."""
    # A step that is being recorded will run on other values, so its reads must stay errors.
    _tensors.answer_from_known_values(xlac.may_execute)


@registry.sweep(Stage.LOCK)
def _let_in_one_thread() -> None:
    """torch_xla has no lock, and a forked process has no XLA. See Note [Threads]."""
    _tensors.guard_operators()
