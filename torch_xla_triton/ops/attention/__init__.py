"""Attention that never materialises its scores.

`function.py` checks a call, and `operators.py` gives it to one of three implementations: cuDNN,
`decoding.py` for a few queries, or the kernels in `forward.py` and `backward.py`. The package
`flex` has kernels of the same kind for `flex_attention`.

Those kernels see a tensor as [outer, length, heads_per_row * head_size]. That covers both layouts
with no copy: [batch, length, heads, size] has every head in a row, and [batch, heads, length, size]
has one. A "head" in them is an index into batch * heads.
"""
