"""Runs a traced step again without tracing it again."""
