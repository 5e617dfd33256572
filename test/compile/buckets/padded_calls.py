"""Runs a function once in a bucket, with the worst values in all padding."""

import contextlib
from unittest import mock

import torch
import torch_xla.debug.metrics as metrics
from torch.utils._pytree import tree_leaves

from torch_xla_triton.compile.buckets import ladder, steps

NO_RULE = "TritonNoPaddingRule::"


@contextlib.contextmanager
def padding_at_once():
    """As if every size with a symbol had changed before. Capacities are as small as can be."""
    torch._dynamo.reset()
    metrics.clear_counters()
    with (
        steps.poisoned(),
        mock.patch.object(ladder, "note_compilation", lambda: ladder.Origin((-1, -1), 0)),
        mock.patch.object(ladder, "_LEAST_CAPACITY", 1),
        mock.patch.object(ladder, "_rounded_up", lambda size, rungs: size + 4 - size % 4),
    ):
        yield


def with_changing_sizes(values, dims=None):
    """Marks the tensors among `values`. `dims(tensor)` defaults to all."""
    for tensor in tree_leaves(values):
        if torch.is_tensor(tensor):
            for dim in dims(tensor) if dims else range(tensor.dim()):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return values


def count(name):
    return metrics.counter_value(name) or 0


def without_a_rule():
    names = [name for name in metrics.counter_names() if name.startswith(NO_RULE) and count(name)]
    return sorted(name.removeprefix(NO_RULE) for name in names)


def assert_all_padded():
    assert not without_a_rule(), without_a_rule()
    assert count("TritonPaddedCalls") and not count("TritonExactCalls")
