"""Rewrites of a program's HLO. pipeline.py lists those that run before XLA compiles it."""
