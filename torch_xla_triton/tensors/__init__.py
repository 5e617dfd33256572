"""The memory that an XLA tensor would have on CUDA. Knows no Triton."""
