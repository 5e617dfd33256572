"""A Triton kernel between two XLA operations, on the GPU if there is one."""

import torch
import torch_xla
import triton
import triton.language as tl

import torch_xla_triton


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


torch_xla_triton.init()
x = torch.randn(1 << 20, device="xla")
out = torch.empty_like(x)
add_kernel[(1024,)](x, x.sin(), out, x.numel(), BLOCK=1024)
loss = out.sum()
torch_xla.sync()  # One XLA graph: sin, the kernel, sum.

torch.testing.assert_close(out.cpu(), x.cpu() + x.cpu().sin())
print(f"sum(x + sin x) = {loss.item():.2f}, on {torch_xla.runtime.device_type()}")
