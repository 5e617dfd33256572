"""Custom calls as lazy nodes, and the one door to the private API of torch_xla."""
