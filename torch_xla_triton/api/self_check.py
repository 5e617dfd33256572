"""The kernel that `python -m torch_xla_triton` runs."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(x: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index))


def run_a_kernel() -> None:
    """Between two XLA operations, one of which needs XLA's matrix library."""
    x = torch.randint(-8, 9, (64, 64)).float()
    on_device = x.to("xla")
    out = torch.empty_like(on_device)
    _double[(4,)](on_device + 1, out, BLOCK=1024)
    if not torch.equal((out @ on_device).cpu(), 2 * (x + 1) @ x):
        raise RuntimeError("A kernel gave a wrong result. Please report it, with the lines above.")
