"""Functions that Dynamo calls while it compiles, and takes the results of as constants."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.torch import constant_fold_functions

F = TypeVar("F", bound=Callable[..., Any])


def fold_while_compiling(function: F) -> F:
    """For a function whose arguments and result are plain values, such as a device's name."""
    constant_fold_functions[function] = None  # type: ignore[call-overload]
    torch._dynamo.allow_in_graph(function)
    return function


def tensors_being_compiled() -> list[torch.Tensor]:
    """The inputs that Dynamo has met so far, if it is compiling in this thread."""
    try:
        inputs = InstructionTranslator.current_tx().output.tracked_fakes
    except AttributeError:
        return []
    return [tracked.fake for tracked in inputs if isinstance(tracked.fake, torch.Tensor)]
