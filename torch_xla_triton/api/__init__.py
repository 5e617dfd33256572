"""The public functions, the entry points, and torch_xla 2.8's names."""
