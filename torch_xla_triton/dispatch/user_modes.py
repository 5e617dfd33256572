"""PyTorch calls a `TorchDispatchMode`, such as `FlopCounterMode`, after functionalization.

On XLA a mode would therefore see no views, no in-place or `out=` operators, and only bare values,
whose views lose writes. `make_fx` would take its inputs for constants. Here a mode is called first,
and sees what it sees on CUDA.
"""

import functools
from typing import Any

from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_xla_triton import _tensors
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage
from torch_xla_triton.patching import Function, patch


@registry.sweep(Stage.USER_MODES)
def _put_modes_first() -> None:
    """PyTorch would show a dispatch mode only what is left after functionalization."""
    for name, schema in kernels.basic_operators():
        _tensors.show_to_modes(name, "Functionalize")
        # A factory has no argument that would lead it to functionalization.
        if any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments):
            _tensors.show_to_modes(name, "Python")


@patch(TorchDispatchMode, "__enter__")
def _install_on_entry(enter: Function) -> Function:
    """The layers for modes slow every operator, so they wait for a mode that sees real tensors."""

    @functools.wraps(enter)
    def wrapper(self: Any) -> Any:
        is_tracing = isinstance(self, ProxyTorchDispatchMode) and not detect_fake_mode()
        if is_tracing or not self.is_infra_mode():
            registry.install_stage(Stage.USER_MODES)
        return enter(self)

    return wrapper
