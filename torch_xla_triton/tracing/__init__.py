"""Launches under Dynamo, FX, custom operators and scan."""
