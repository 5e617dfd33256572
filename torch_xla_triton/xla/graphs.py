"""Compiling pending tensors into a graph that can run again on other inputs."""

import contextlib
import gc
import re
from collections.abc import Iterator, Sequence

import torch
import torch_xla

from torch_xla_triton.xla.xlac import BINDINGS

# Identifies the buffer of each computed tensor.
buffer_handles = BINDINGS._get_tensors_handle


def run(graph: bytes, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return BINDINGS._run_cached_graph(graph, inputs)


def inputs_of(results: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """The graph's parameters, in order. None stands for the random seed."""
    ids, inputs = BINDINGS._get_tensors_xla_device_data_node(results)
    seed = BINDINGS._get_seed_info_id()
    return [None if id == seed else tensor for id, tensor in zip(ids, inputs, strict=True)]


def current_seed(device: torch.device) -> torch.Tensor:
    return BINDINGS._get_base_seed_as_tensor(str(device))


def compile_graph(results: Sequence[torch.Tensor], donated: Sequence[torch.Tensor]) -> bytes:
    """The hash by which `run` finds it."""
    was_enabled = BINDINGS._xla_get_enable_alias_with_buffer_donor_config()
    BINDINGS._xla_set_enable_alias_with_buffer_donor_config(True)
    for tensor in donated:
        BINDINGS._set_buffer_donation(tensor, True)
    try:
        BINDINGS._xla_warm_up_cache(results, [])
        return BINDINGS._get_graph_hash(results)
    finally:
        for tensor in donated:
            BINDINGS._set_buffer_donation(tensor, False)
        BINDINGS._xla_set_enable_alias_with_buffer_donor_config(was_enabled)


def pending_shapes() -> list[str]:
    """Of every live tensor that a sync would compute. Slow if there are many."""
    gc.collect()
    report = BINDINGS._xla_tensors_report(1, "")
    return re.findall(r"^Tensor: id=\d+, shape=(\w+\[.*?\])", report, re.MULTILINE)


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """Makes whatever would cut the graph raise."""
    was_allowed = BINDINGS._get_allow_execution()
    BINDINGS._set_allow_execution(False)
    try:
        with torch_xla.experimental.eager_mode_context(False):
            yield
    finally:
        BINDINGS._set_allow_execution(was_allowed)
