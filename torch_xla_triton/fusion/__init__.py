"""Writes one Triton kernel for each large sum and the elementwise work around it.

Note [Fusion]

XLA ends a kernel at each reduction. So a norm reads its input two or three times, and each sum over
a batch, such as the gradient of a bias, reads it once more. One kernel that holds whole rows can do
all of that in one pass. This rewrite works on HLO, so it serves any model, compiled or not.

1. graph.py inlines the program's calls, and merges equal values.
2. roles.py gives each value a role, a stage, and the layout that XLA is expected to choose.
3. groups.py joins the connected values of a stage. Each group with a reduction may become a kernel.
4. storing.py chooses what a group reads of earlier ones, and what it computes again.
5. source.py prints each kernel, binaries.py compiles it, and program.py puts its call in place.

A kernel takes values of the program and gives values of the program. All other instructions stay,
and XLA drops those that nothing needs. So a poor choice in steps 2 to 4 costs only time or memory.
"""
