"""Runs code that was written for CUDA on XLA tensors."""
