"""How graphs are run, and what happens when one cannot be."""

from torch_xla_triton import dispatch
from torch_xla_triton.ops import normalization


def install() -> None:
    dispatch.wrap("native_batch_norm", "Functionalize", normalization.write_statistics)
