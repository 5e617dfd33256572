"""Rewrites of a program's HLO, which run just before XLA compiles it."""
