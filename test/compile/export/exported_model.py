"""A model with every kind of launch. `python exported_model.py FILE` exports it."""

import sys
from typing import NamedTuple

import support
import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_xla_triton

SHIFT = tl.constexpr(0.25)


class Line(NamedTuple):
    scale: float
    shift: torch.Tensor


@triton.constexpr_function
def half(size):
    return size // 2


@triton.jit
def squash(x, gain=2.0):
    return tanh(gain * x) + SHIFT


@triton.autotune([triton.Config({"BLOCK": 512})], key=[])
@triton.jit
def activate(x, n, out, FUNCTION: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    index, inside = support.block_of(n, half(BLOCK))
    tl.store(out + index, FUNCTION(tl.load(x + index, inside).to(TYPE)), inside)


@triton.jit
def rescale_rows(rows, line):
    block = rows.load([0, 0])
    rows.store([0, 0], block * line.scale + tl.load(line.shift))


@torch.library.triton_op("exported::add", mutates_args=())
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    support.over(torch.library.wrap_triton(support.add), x, x, y, out)
    return out


class Model(torch.nn.Module):
    """`reference` in test_export.py is the same in plain PyTorch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 32))
        self.register_buffer("shift", torch.tensor([0.5]))

    def forward(self, x):
        n = x.numel()
        y = torch_xla_triton.triton_call(
            *(x * self.weight, n),
            kernel=activate,
            grid=lambda meta: triton.cdiv(2 * n, meta["BLOCK"]),
            out=x,
            FUNCTION=squash,
            TYPE=tl.float32,
        )
        y = y.detach().clone()
        rescale_rows[(1,)](TensorDescriptor.from_tensor(y[8:], [8, 32]), Line(3.0, self.shift))
        heads = add(x, y).view(1, 1, 16, 32).bfloat16()
        return y, torch_xla_triton.ops.flash_attention(heads, heads, heads, is_causal=True)


def export(strict=False):
    example = torch.zeros(16, 32, device="xla")
    return torch.export.export(Model().to("xla"), (example,), strict=strict)


if __name__ == "__main__":
    torch_xla_triton.init()
    program = export()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has this machine's paths.
    torch.export.save(program, sys.argv[1])
