"""The rule of each operator for padded tensors. See `steps.rule` and Note [Buckets]."""
