"""What else format 1 can hold: our other operators, constants and handlers.

`python exported_operations.py FOLDER` exports it, with whichever release is installed.
"""

import sys

import exported_model
import numpy as np
import torch
import torch.nn.functional as F

import torch_xla_triton


class Operations(torch.nn.Module):
    """`test_every_operator_of_format_1` in test_export.py has the same in plain PyTorch."""

    def __init__(self):
        super().__init__()
        self.launches = exported_model.Model().to("xla")
        self.ends = torch.tensor([8, 16], dtype=torch.int32).to("xla")

    def forward(self, x, targets):
        narrow = x.bfloat16()
        heads = narrow.view(1, 16, 1, 32).transpose(1, 2)
        return (
            *self.launches(x),
            torch_xla_triton.ops.flash_attention(
                *[heads] * 3, is_causal=True, heads_last=True, sliding_window=4, softcap=5.0
            ),
            torch._grouped_mm(narrow, narrow.view(2, 32, 8), self.ends),
            torch._grouped_mm(narrow.mT, narrow, self.ends),
            F.cross_entropy(x, targets),
            F.max_pool2d(x.view(1, 2, 16, 16), 3, 2),
            F.dropout(x, 0.25),
        )


class Handler(torch.nn.Module):
    """Calls the handler of examples/custom_call."""

    def forward(self, x):
        return torch_xla_triton.custom_call("scale", [x], x, attributes={"factor": np.float32(2)})


if __name__ == "__main__":
    torch_xla_triton.init()
    x, targets = torch.zeros(16, 32, device="xla"), torch.zeros(16, dtype=torch.int64, device="xla")
    programs = {
        "operations": torch.export.export(Operations(), (x, targets)).run_decompositions({}),
        "handler": torch.export.export(Handler(), (x,)),
    }
    for name, program in programs.items():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has this machine's paths.
        torch.export.save(program, f"{sys.argv[1]}/exported_format_1_{name}.pt2")
