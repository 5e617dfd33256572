"""Whole steps: recording and replaying them, and undoing one that cannot start."""
