"""An endless loop stands in for a collective on the GPU whose other ranks never come."""

import time

import torch
from torch_xla.core import xla_op_registry

import torch_xla_triton
from torch_xla_triton import _C

torch_xla_triton.init()


def double_while_small(x):
    return x.while_loop(lambda x: x < x.scalar(x.builder(), 5, x.shape().dtype), lambda x: x + x)


loop = xla_op_registry.register("double_while_small", double_while_small)
_C.watch_executions(3)
result = loop(torch.tensor(2.0).to("xla")).item()
time.sleep(4)
print(f"idle for a while: {result:g}", flush=True)
loop(torch.tensor(-2.0).to("xla")).item()
