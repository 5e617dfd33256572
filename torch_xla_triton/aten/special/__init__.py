"""The special functions, such as `lgamma`, and the gradients of samples that need them.

HLO has no instruction for them. Each is one node, which computes in float64 and rounds once, so
one formula serves every dtype and keeps its digits where terms cancel.
"""
