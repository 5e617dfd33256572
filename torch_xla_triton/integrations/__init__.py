"""What other libraries need in order to run on XLA."""
