"""Repairs of PyTorch's operators on XLA, and the rules that they follow, by family."""
