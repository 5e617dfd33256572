"""What a compiled kernel takes, writes and needs. Knows no torch_xla."""
