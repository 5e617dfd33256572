"""Which of PyTorch's own functions reach `ops` on XLA tensors."""
