"""Warns when a launch seems to describe a strided view by the strides of its base."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_triton.kernel.compiled import Kernel

_STRIDE_NAME = re.compile(r"stride|pitch|^ld[a-z_]?$|_ld$", re.IGNORECASE)


def warn_of_base_strides(
    kernel: Kernel,
    values: Sequence[Any],
    tensors: Sequence[torch.Tensor | None],
    lost_strides: dict[int, tuple[int, ...]],
) -> None:
    present = [tensor for tensor in tensors if tensor is not None]
    own_strides = {stride for tensor in present for stride in tensor.stride()}
    sizes = {size for tensor in present for size in (*tensor.shape, tensor.numel())}

    numbers = {leaf.name: leaf.pick(values) for leaf in kernel.scalars}
    numbers |= {
        name: value for name, value in kernel.constants.items() if _STRIDE_NAME.search(name)
    }
    for leaf in kernel.memory:
        if leaf.is_descriptor:
            numbers |= {
                f"{leaf.name}.strides[{i}]": n for i, n in enumerate(leaf.pick(values).strides)
            }

    for index, strides in lost_strides.items():
        for name, number in numbers.items():
            if (
                type(number) is not int
                or number == 0
                or number not in strides
                or number in own_strides
            ):
                continue
            # A size that happens to equal the stride is far more common than the mistake.
            if number not in sizes or _STRIDE_NAME.search(name):
                warnings.warn(
                    kernel.describe(
                        f"is a strided view, which the kernel gets as a dense copy, but '{name}' is"
                        f" {number}, a stride of its base. Pass the view's own stride(), or the"
                        " base and an offset.",
                        kernel.memory[index],
                    ),
                    stacklevel=1,
                )
