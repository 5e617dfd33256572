"""Lets Dynamo trace `nn.RNN`, `nn.GRU` and `nn.LSTM` whose weights are on XLA."""

import functools
from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder

from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors.storage import is_on_xla


@patch(VariableBuilder, "wrap_module")
def _allow_recurrent_modules(wrap_module: Function) -> Function:
    """Dynamo breaks its graph at these modules, to leave them to cuDNN. They would then run outside
    any bucket, and compile for each length.
    """

    @functools.wraps(wrap_module)
    def wrapper(self: Any, module: torch.nn.Module) -> Any:
        if isinstance(module, torch.nn.RNNBase) and any(map(is_on_xla, module.parameters())):
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(self, module)
        return wrap_module(self, module)

    return wrapper
