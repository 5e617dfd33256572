"""From Dynamo's graph to graphs of ATen operators, with as little tracing as can be.

Note [Tracing]

AOTAutograd runs Dynamo's graph on fake tensors, twice, and its backward pass once. That takes
milliseconds for each operator, and three times as long with symbolic sizes. Two things spare it:

- A module that is repeated, such as a transformer's layer, is traced once. Its other calls copy
  the nodes of that trace. See repeats.py and copying.py.
- The finished graphs are kept in the persistent cache. See keys.py and stored.py.

Both need a graph whose text decides its trace. A library's operator or a Triton kernel may depend
on anything in the process, so it is always traced.
"""
