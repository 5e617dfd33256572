"""The private API of torch_xla, and custom calls and single instructions as lazy nodes."""
