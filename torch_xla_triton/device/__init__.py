"""What PyTorch expects of a device: random state, precision, saving, exchange and ranks."""
