"""PyTorch's random operators, drawn from XLA's random state."""
