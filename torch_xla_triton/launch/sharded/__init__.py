"""Under SPMD, each device runs only those programs of a launch that touch its own shards.

Note [Sharded launches]

A launch is traced as always, on whole tensors. XLA cannot see into it, and would gather its
operands. So a program that has launches is rewritten before XLA compiles it for several devices.

1. splits.py cuts one axis of the grid into equal ranges, and each buffer into as many equal runs of
   its memory. A buffer *follows* if kernel/footprint proves that range k touches only run k. A
   launch can be split if every buffer that it writes follows. The others are read whole.
2. inference.py asks XLA how the buffers that follow will be sharded. The answer decides only where
   a launch runs: the rewritten program states those shardings, and XLA moves any data that differs.
3. rewriting.py gives each device a call on its own runs, with a grid of one range. A small table,
   sharded too, tells the kernel its first program and the whole grid, and moves each pointer back
   by the start of its run. So ids, strides and sizes mean what they did.
"""
