"""Makes PyTorch's settings and autocast govern XLA tensors."""

from torch_xla_triton import _tensors, dispatch
from torch_xla_triton.device import precision
from torch_xla_triton.dispatch import autocast
from torch_xla_triton.xla import graph_hashes, xlac


def install() -> None:
    """After every other patch of an operator, since it builds on their kernels."""
    precision.install()
    precision.take_over_from_torch_xla()
    setattr(xlac.BINDINGS, xlac.SET_PRECISION, precision.set_by_name)
    setattr(xlac.BINDINGS, xlac.GET_PRECISION, precision.name_in_force)
    _tensors.mark_deterministic_nodes(xlac.BINDINGS.__file__)

    autocast.install()
    autocast.stay_out_of(dispatch.overridden())
    dispatch.implement("_amp_update_scale", graph_hashes.update_loss_scale)
