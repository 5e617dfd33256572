"""Operators that take the gradient that PyTorch gives them on other devices."""

from torch_xla_triton.dispatch import Stage, install_with, kernels


def _take_standard(name: str) -> None:
    kernels.register(name, "AutogradXLA", kernels.kernel_of(name, "AutogradCPU"), with_keyset=True)


install_with(
    "cross diag kl_div selu_ std std.dim",
    Stage.GRADIENT,
    cause="torch_xla's kernel hides PyTorch's definition from autograd, which then warns.",
)(_take_standard)
install_with(
    "native_layer_norm",
    Stage.GRADIENT,
    cause="torch_xla differentiates its batch norm. Other devices call native_layer_norm_backward.",
)(_take_standard)
