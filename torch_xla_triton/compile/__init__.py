"""`torch.compile` and `torch.export` on XLA tensors."""
