"""PyTorch's global settings, as the one key that every cache of traced work shares.

Note [Modes]

On CUDA, the settings at the time of a call decide its result. Here a call is only traced, and the
settings may have changed again by the time it runs. So each one is built into the lazy graph while
the call is traced, which also puts it into the graph's hash and the persistent cache's key.

Whatever skips that tracing must know under which settings it was done. Nodes, compiled functions
and shape checks skip operators, and use `of_operators`. Recordings skip Python too, and use
`of_python`, which includes it. A launch depends on no setting, so its caches use neither.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.utils import _device

from torch_xla_triton import _tensors
from torch_xla_triton._tensors import Determinism
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.xla import proto
from torch_xla_triton.xla.locking import exclusive

# _tensors.pyi describes these.
of_operators = _tensors.operator_modes
products_may_use_tf32 = _tensors.products_may_use_tf32
must_be_portable = _tensors.must_be_portable


def of_python() -> dict[str, Hashable]:
    """Each setting, by the name that a warning gives it."""
    backends = torch.backends
    return {
        "the precision, determinism, default dtype or attention back ends": of_operators(),
        "the grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (
            torch.is_autocast_cache_enabled(),
            *map(torch.is_autocast_enabled, ("xla", "cuda", "cpu")),
            *map(torch.get_autocast_dtype, ("xla", "cuda", "cpu")),
        ),
        "anomaly detection": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "the default device": _device.CURRENT_DEVICE,
        "a torch function mode or dispatch mode": (
            *map(type, torch.overrides._get_current_function_mode_stack()),
            *map(type, torch.utils._python_dispatch._get_current_dispatch_mode_stack()),
        ),
        "the hooks for saved tensors": torch._C._autograd._top_saved_tensors_default_hooks(True)
        is not None,
        # These change no operator of ours, but a model's own code may ask for them.
        "a flag of torch.backends": (
            *(backends.opt_einsum.enabled, backends.opt_einsum.strategy),
            *(backends.mha.get_fastpath_enabled(), backends.cuda.matmul.allow_fp16_accumulation),
            *(backends.cudnn.enabled, backends.cudnn.benchmark),
        ),
    }


def must_be_deterministic(program: bytes) -> bool:
    """For the HloModuleProto that is being compiled. XLA has this option only per program."""
    asked = _tensors.determinism_of_last_graph()
    if asked != Determinism.CONVOLUTIONS:
        return asked == Determinism.EVERYTHING
    computations = proto.Module.FromString(program).computations
    return any(each.opcode == "convolution" for c in computations for each in c.instructions)


@patch("torch_xla.stablehlo", "_exported_program_to_stablehlo_bundle")
def _trace_portably(export: Function) -> Function:
    """StableHLO has no room for kernels, so a convolution in it has to stay one."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with exclusive:
            before = _tensors.set_portable(True)
            try:
                return export(*args, **kwargs)
            finally:
                _tensors.set_portable(before)

    return wrapper
