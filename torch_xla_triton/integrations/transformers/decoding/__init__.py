"""transformers' `generate`, with shapes that do not change from token to token.

Note [Generating]

transformers' own loop runs on the CPU, where a growing text compiles nothing. It gets a stand-in
for the model (loop.py), which hands each call to a stepper (stepper.py). That pads the call's
inputs to a bucket, keeps the cache at a fixed number of *slots*, and runs the model as a recording.

The stepper sees the true inputs of every call, so it notices when they are not what it assumed.
Whatever cannot be followed takes the next of these ways, each of which gives the same tokens:

1. A *run*: several steps, and the choice of their tokens, in one recording. It runs ahead of the
   loop, which is then handed the tokens one by one.
2. One recording for each step, whose logits go to a small graph or to the CPU.
3. The same step, traced anew for each token. So Python may read tensors and have side effects.
4. The model's plain call on transformers' own cache, which compiles for each token.
"""
