"""What code written for CUDA asks of PyTorch and Triton."""

from torch.utils._python_dispatch import TorchDispatchMode

from torch_xla_triton import dispatch
from torch_xla_triton.api.patches.wrapping import wrap
from torch_xla_triton.aten import wide_products
from torch_xla_triton.dispatch import user_modes


def install() -> None:
    for name, kernel in wide_products.KERNELS.items():
        dispatch.implement(name, kernel)
    wrap(TorchDispatchMode, "__enter__", user_modes.repair_on_entry)
