"""Runs a compiled graph at rounded-up sizes, so that inputs of many shapes share one XLA program.

Note [Buckets]

XLA compiles for fixed shapes. Once a size of a compiled function has changed, Dynamo's graph has a
symbol for it. A *bucket* gives each such symbol a *capacity*, and serves every call whose *true*
sizes fit. The graph then runs on tensors of those capacities, with the true sizes as data.

What lies beyond a true size is *padding*, and may hold anything, even NaN. So each operator needs a
*rule* that keeps padding out of the real elements. A graph with an operator that has none runs at
its exact sizes.

- ladder.py chooses the bucket, and steady_graphs.py leaves a steady shape on its exact graph.
- checkpoints.py gives a recomputation the graph and the bucket of its first pass.
- sizes.py and padded.py have the numbers and the tensors that rules work on.
- steps.py applies the rules, which are in rules/.
- edges.py pads the inputs, and gives results their true shapes.
- segments.py makes a node for a bucket, and calls.py runs the nodes and the live steps between.
- program.py is what AOTAutograd calls.
"""
