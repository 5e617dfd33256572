"""torch_xla's own setting of the precision of products, which here governs PyTorch's."""

from torch_xla_triton import _tensors
from torch_xla_triton.runtime import options
from torch_xla_triton.xla import modes, xlac

# The last of torch_xla's names that allows TF32, which is the one to answer with.
_name_of_tf32 = "high"


def take_over_from_torch_xla() -> None:
    """Keeps a precision that was set before `init()`."""
    if (name := getattr(xlac.BINDINGS, xlac.GET_PRECISION)()) != "default":
        set_by_name(name)
    # The adapter cannot edit StableHLO.
    is_out_of_reach = options.flag("XLA_STABLEHLO_COMPILE")
    getattr(xlac.BINDINGS, xlac.SET_PRECISION)("highest" if is_out_of_reach else "default")


def set_by_name(name: str) -> None:
    """Stands in for the function behind `torch_xla.backends.set_mat_mul_precision`."""
    global _name_of_tf32
    name = name.strip().lower()
    if name not in ("default", "high", "highest"):
        raise ValueError(f"The precision must be 'default', 'high' or 'highest', not {name!r}.")
    _tensors.override_tf32(name != "highest")
    if name != "highest":
        _name_of_tf32 = name


def name_in_force() -> str:
    return _name_of_tf32 if modes.products_may_use_tf32() else "highest"
