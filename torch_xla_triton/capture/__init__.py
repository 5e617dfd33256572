"""Ways to skip the tracing of a step: `torch.compile`, `replay` and `decode`."""
