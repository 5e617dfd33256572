"""Rewrites a small graph so that one executable serves it at many sizes.

Note [Padded parts]

A loss or a metric outside a compiled function has true sizes, and so is a new graph for each
length. Its HLO is rewritten instead, to run on arrays of rounded-up *capacities* with the true
sizes as data. The real elements come first in each dimension, and the padding may hold anything.

Each graph is rewritten from its own numbers, instruction by instruction. What earlier graphs of its
*family* had only decides which numbers become data. So a wrong guess there costs a compilation, and
never a wrong value. Graphs of other sizes mostly give the very same module, which is compiled once.

- families.py lists a module's steps, and finds the numbers that change.
- builder.py writes the new module.
- rules.py pads each kind of instruction.
- rewriting.py goes through a graph, and says what to give the new module.
"""
