"""Attention that never materialises its scores.

The kernels see a tensor as [outer, length, heads_per_row * head_size]. That covers both layouts
with no copy: [batch, length, heads, size] has every head in a row, and [batch, heads, length, size]
has one. A "head" below is an index into batch * heads.
"""
