"""Random whole programs, which must give on XLA tensors what they give on the CPU.

A program is a list of Python statements. `generating` writes one from a seed, `vocabulary` has the
names that it uses, and `checking` runs it on both devices and shrinks it if they disagree.
"""
