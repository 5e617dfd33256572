"""torch_xla 2.9 removed its `GradScaler` along with its CUDA support."""

import inspect
from typing import Any

import torch
import torch_xla
import torch_xla.amp

from torch_xla_triton.patching import provide_as, replace

provide_as("torch_xla.amp.grad_scaler", __name__)


@replace(torch_xla.amp, "GradScaler", cause=__doc__)
class GradScaler(torch.amp.GradScaler):
    """PyTorch's scaler, with torch_xla 2.8's arguments.

    With `use_zero_grad`, a step whose gradients overflowed runs on zeros instead of being skipped,
    so nothing is read on the host.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        use_zero_grad: bool = False,
    ) -> None:
        super().__init__("xla", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.use_zero_grad = use_zero_grad

    def _maybe_opt_step(
        self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        overflows = sum(optimizer_state["found_inf_per_device"].values())
        # The optimizers in torch_xla.amp.syncfree skip a step on the device.
        if "found_inf" in inspect.signature(optimizer.step).parameters:
            return optimizer.step(*args, found_inf=overflows, **kwargs)
        if not self.use_zero_grad:
            return super()._maybe_opt_step(optimizer, optimizer_state, *args, **kwargs)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.masked_fill_(overflows != 0, 0)
        return optimizer.step(*args, **kwargs)
