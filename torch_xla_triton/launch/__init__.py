"""Turns a Triton launch on XLA tensors into a custom call."""
