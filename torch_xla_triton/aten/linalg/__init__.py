"""Factorizations, and what is computed from them.

XLA has instructions for triangular systems and for reflections. The rest is written here as loops
on the device, with LAPACK's conventions, since XLA has no LU, its Cholesky factorization does not
say where it failed, and its decompositions give only seven digits.
"""
