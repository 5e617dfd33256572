"""torch_xla's own setting of the precision of products, and PyTorch's deterministic mode."""

from torch_xla_triton import _tensors
from torch_xla_triton.patching import at_init, replace
from torch_xla_triton.runtime import options
from torch_xla_triton.xla import modes, xlac

# Both "default" and "high" allow TF32. The getter answers with the one that was set last.
_name_of_tf32 = "high"


@at_init(first=True)
def take_over_from_torch_xla() -> None:
    """torch_xla's one precision would override PyTorch's settings, so it is left unnamed.

    A precision that was set before `init()` is kept, as PyTorch's setting.
    """
    if (name := xlac.BINDINGS._xla_get_mat_mul_precision()) != "default":
        set_by_name(name)
    # Our passes cannot set each product's precision in StableHLO, so there all are exact.
    uses_stablehlo = options.flag("XLA_STABLEHLO_COMPILE")
    xlac.BINDINGS._xla_set_mat_mul_precision("highest" if uses_stablehlo else "default")


@replace(xlac.BINDINGS, "_xla_set_mat_mul_precision")
def set_by_name(name: str) -> None:
    """torch_xla would read its setting only when it lowers a graph, and not for each product."""
    global _name_of_tf32
    name = name.strip().lower()
    if name not in ("default", "high", "highest"):
        raise ValueError(f"The precision must be 'default', 'high' or 'highest', not {name!r}.")
    _tensors.override_tf32(name != "highest")
    if name != "highest":
        _name_of_tf32 = name


@replace(xlac.BINDINGS, "_xla_get_mat_mul_precision")
def name_in_force() -> str:
    """torch_xla's answer would ignore PyTorch's settings, which decide the precision."""
    return _name_of_tf32 if modes.products_may_use_tf32() else "highest"


@at_init()
def _mark_deterministic_nodes() -> None:
    """torch_xla does not record which nodes were traced in PyTorch's deterministic mode."""
    _tensors.mark_deterministic_nodes(xlac.BINDINGS.__file__)
