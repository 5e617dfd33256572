"""Makes autocast treat each operator as it does on CUDA. The lists are in ATen/autocast_mode.h."""

import torch

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Cast
from torch_xla_triton.dispatch import kernels, registry
from torch_xla_triton.dispatch.stages import Stage


def install(cast: Cast, name: str) -> None:
    """torch_xla has the TPU's lists of operators to cast, which differ from CUDA's."""
    if cast == Cast.NOTHING and not _would_cast_inside(name):
        kernels.register(name, "AutocastXLA", torch.library.fallthrough_kernel)
    else:
        _tensors.cast_under_autocast(name, cast)


@registry.sweep(Stage.AUTOCAST)
def _stay_out_of_our_kernels() -> None:
    """We write this in terms of other operators, which autocast would cast. CUDA has one kernel."""
    for name in kernels.written_in_python - registry.declared(Stage.AUTOCAST).keys():
        if _would_cast_inside(name) and not kernels.has_kernel(name, "AutocastCUDA"):
            _tensors.cast_under_autocast(name, Cast.NOTHING)


def _would_cast_inside(name: str) -> bool:
    is_composite = kernels.has_kernel(name, "CompositeImplicitAutograd")
    return not is_composite and name in kernels.written_in_python
