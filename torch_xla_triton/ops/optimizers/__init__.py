"""Optimizers and gradient clipping, each as one node over all parameters."""
