"""What torch_xla 2.9 lacks or gets wrong."""
