"""Lets a model with Liger's kernels share compiled graphs between lengths."""
