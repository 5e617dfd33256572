"""The public functions, the entry points, and the one list of patches."""
