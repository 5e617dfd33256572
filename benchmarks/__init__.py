"""Compares this package with its peers on one GPU: `python -m benchmarks`."""
