"""Lowering or compiling pending tensors into a graph that can run again on other inputs."""

import contextlib
import functools
import gc
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
from torch_xla.core import xla_builder

from torch_xla_triton import _tensors
from torch_xla_triton.xla.locking import exclusive
from torch_xla_triton.xla.xlac import BINDINGS

# Parts of error messages, which are all that tells these errors apart. From `tracing_only`:
REFUSED_EXECUTION = "Unexpected execution"
# From reading a placeholder, or a copy of one:
NO_VALUE = "An XLA tensor has no value"
# From `run`, once a graph has left torch_xla's cache:
DROPPED_GRAPH = "Failed to get computation by hash"
# Identifies the buffer of each computed tensor.
buffer_handles = BINDINGS._get_tensors_handle

tensor_id = BINDINGS._xla_get_tensor_id


def hash_of(results: Sequence[torch.Tensor]) -> bytes:
    """Identifies the graph that would compute them, whatever the values of its inputs."""
    return BINDINGS._get_graph_hash(results)  # Looked up late: the host back end wraps it.


def run(graph: bytes, inputs: Sequence[Any], given_up: Sequence[int] = ()) -> list[torch.Tensor]:
    """The inputs at the positions `given_up` are not read again. See Note [Ownership]."""
    start = functools.partial(BINDINGS._run_cached_graph, graph, inputs)
    return _tensors.run_recorded(inputs, given_up, start)


def inputs_of(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The graph's parameters, in order."""
    return BINDINGS._get_tensors_xla_device_data_node(results)[1]


@exclusive
def compile_graph(results: Sequence[torch.Tensor], donated: Sequence[torch.Tensor]) -> bytes:
    """Compiles without running, and returns the hash by which `run` finds the graph."""
    was_enabled = BINDINGS._xla_get_enable_alias_with_buffer_donor_config()
    BINDINGS._xla_set_enable_alias_with_buffer_donor_config(True)
    for tensor in donated:
        BINDINGS._set_buffer_donation(tensor, True)
    try:
        BINDINGS._xla_warm_up_cache(results, [])
        return hash_of(results)
    except ValueError as error:  # torch_xla's type for a failed compilation. A sync changes it too.
        raise RuntimeError(*error.args) from None
    finally:
        for tensor in donated:
            BINDINGS._set_buffer_donation(tensor, False)
        BINDINGS._xla_set_enable_alias_with_buffer_donor_config(was_enabled)


def pending_shapes() -> list[str]:
    """The shapes of all live tensors that a sync would compute. Slow if there are many."""
    gc.collect()
    report = BINDINGS._xla_tensors_report(1, "")
    return re.findall(r"^Tensor: id=\d+, shape=(\w+\[.*?\])", report, re.MULTILINE)


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """Makes whatever would cut the graph raise. Other threads wait meanwhile."""
    with exclusive, torch_xla.experimental.eager_mode_context(False):
        was_allowed = BINDINGS._get_allow_execution()
        BINDINGS._set_allow_execution(False)
        try:
            yield
        finally:
            BINDINGS._set_allow_execution(was_allowed)


def placeholder(shape: Sequence[int], type_name: str) -> torch.Tensor:
    """A tensor of the default device with no buffer. A graph that uses it cannot run."""
    return BINDINGS._xla_create_placeholder_tensor(xla_builder.mkshape(type_name, shape).shape)


def lower(
    name: str, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> tuple[bytes, list[int | torch.Tensor]]:
    """The HloModuleProto of `results`, and its parameters: positions in `inputs`, or constants."""
    context = BINDINGS.lowering.LoweringContext(name)
    context.build(results)
    sources = dict(context.device_parameter_id_tensor_mapping())
    sources |= {context.tensor_parameter_id(tensor): i for i, tensor in enumerate(inputs)}
    sources.pop(-1, None)  # torch_xla gives this number to unused inputs.
    return context.hlo(), [sources[number] for number in range(len(sources))]


@contextlib.contextmanager
def default_device(device: torch.device | str) -> Iterator[None]:
    before = BINDINGS._xla_get_default_device()
    BINDINGS._xla_set_default_device(str(device))
    try:
        yield
    finally:
        BINDINGS._xla_set_default_device(before)


@contextlib.contextmanager
def numbers_as_constants() -> Iterator[None]:
    """Builds Python numbers into the graph. torch_xla otherwise uploads all but 0 and 1."""
    before = BINDINGS._get_xla_all_numbers_special_scalars()
    BINDINGS._set_xla_all_numbers_special_scalars(True)
    try:
        yield
    finally:
        BINDINGS._set_xla_all_numbers_special_scalars(before)
