"""Reads that the host can answer by itself.

Note [Known values]

Code written for CUDA often asks about its batch: `(labels != -100).sum().item()`, `mask.all()`. As
a graph, such a read queues behind the last step. The GPU would then idle while the rest of this
step is traced, and the host while it runs.

So a small integer tensor that came from the host, or was made from numbers, keeps a formula: a copy
of the upload, and the operators since. `item` and `equal` follow the formula with PyTorch's CPU
kernels. Integer arithmetic is exact, so the answer is the device's. A single float has a formula
too, but only until something computes with it.

The lazy graph is traced as ever, and everything else uses the device's value, even `cpu()`.
"""

from collections.abc import Callable
from typing import Any

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Step
from torch_xla_triton.xla import xlac

# None divides or indexes, since the device answers bad operands of those in its own way.
_STEPS = {
    Step.COPY: "_to_copy",
    Step.MOVE: """
        clone constant_pad_nd expand_copy fill_.Scalar full permute_copy select_copy.int
        slice_copy.Tensor view_copy zero_
    """,
    Step.ARITHMETIC: """
        _unsafe_view abs add.Scalar add.Tensor all all.dim amax amin any any.dim arange.start_out
        bitwise_and.Tensor bitwise_not bitwise_or.Tensor cat clamp clamp_max clamp_min
        count_nonzero cumsum eq.Scalar eq.Tensor flip ge.Scalar ge.Tensor gt.Scalar
        gt.Tensor le.Scalar le.Tensor logical_and logical_not logical_or lt.Scalar lt.Tensor
        masked_fill.Scalar max maximum min minimum mul.Scalar mul.Tensor ne.Scalar ne.Tensor neg
        repeat rsub.Scalar stack sub.Scalar sub.Tensor sum sum.dim_IntList where.self
    """,
}


def install() -> None:
    """After all other kernels, so that a formula holds the call as the program made it."""
    for step, names in _STEPS.items():
        for name in names.split():
            _tensors.follow_on_host(name, step)
    # A step that is being recorded will run on other values, so its reads must stay errors.
    _tensors.answer_from_known_values(xlac.may_execute)


def keep_across(sync: Callable[..., None]) -> Callable[..., None]:
    def wrapper(*args: Any, **kwargs: Any) -> None:
        _tensors.keep_labels_across(lambda: sync(*args, **kwargs))

    return wrapper
