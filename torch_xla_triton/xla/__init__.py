"""Custom calls as lazy nodes, batches of them, and the private API of torch_xla."""
