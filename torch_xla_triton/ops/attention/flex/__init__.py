"""PyTorch's `flex_attention`, fused.

Note [Flex attention]

Even an uncompiled call goes through Dynamo, which makes graphs of `score_mod` and `mask_mod` and
passes them to a higher-order operator. `routing.py` takes that call, and gives it to an ordinary
operator of ours. So compiled graphs, their cache and exported programs hold no graph of a mod.

1. `capturing.py` runs, as plain PyTorch, the part of each graph that is the same for every score.
   What the rest needs of it are the *captured* tensors.
2. `recording.py` runs the rest once, and its gradient, and notes each operator as a step of `Mods`.
3. `Mods` travels in the operator's settings, as data.
4. `printing.py` makes Triton functions of it, which the kernels take as constants.

The lists of a BlockMask and the captured tensors are operands, so other values compile nothing.
A call that the kernels cannot take goes on to PyTorch's own code, through `unfused.py`.
"""
