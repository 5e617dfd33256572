"""`torch.export` of programs with XLA tensors and launches."""
