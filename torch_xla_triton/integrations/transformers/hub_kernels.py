"""From 5.25, `from_pretrained` and `train` swap layers for kernels from the hub by default."""

import functools
from typing import Any

import torch

from torch_xla_triton.integrations.transformers import releases
from torch_xla_triton.patching import after_import, at_init
from torch_xla_triton.tensors import storage


@at_init()
def keep_torch_layers() -> None:
    """The package `kernels` refuses the device name "xla", so no pretrained model could train. In a
    script for CUDA it would load CUDA C++, which does not take XLA tensors.
    """
    after_import("transformers.integrations.hub_kernels", _wrap, keep_torch_layers.__doc__)


def _wrap(module: Any) -> None:
    if not (releases.is_at_least(releases.OLDEST) and module.is_kernels_available()):
        return
    kernelize = module._kernels_kernelize

    @functools.wraps(kernelize)
    def wrapper(model: torch.nn.Module, **options: Any) -> Any:
        if any(map(storage.is_on_xla, model.parameters())):
            # Only a name is checked. A device that has no kernels gets PyTorch's layers.
            options["device"] = torch.device("xla")
        return kernelize(model, **options)

    module._kernels_kernelize = wrapper
