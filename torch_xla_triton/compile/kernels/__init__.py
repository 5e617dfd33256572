"""Triton launches under Dynamo and FX."""
