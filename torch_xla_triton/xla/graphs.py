"""Lowering or compiling pending tensors into a graph that can run again on other inputs."""

import contextlib
import functools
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
    for tensor in donated:
        BINDINGS._set_buffer_donation(tensor, True)
    try:
        with _setting("_xla_{}_enable_alias_with_buffer_donor_config", True):
            BINDINGS._xla_warm_up_cache(results, [])
            return hash_of(results)
    except ValueError as error:  # torch_xla's type for a failed compilation. A sync changes it too.
        raise RuntimeError(*error.args) from None
    finally:
        for tensor in donated:
            BINDINGS._set_buffer_donation(tensor, False)


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """Makes whatever would cut the graph raise. Other threads wait meanwhile."""
    with (
        exclusive,
        torch_xla.experimental.eager_mode_context(False),
        _setting("_{}_allow_execution", False),
    ):
        yield


def allowing_execution() -> contextlib.AbstractContextManager[None]:
    """Lifts the ban of `tracing_only`, which also hides known values."""
    return _setting("_{}_allow_execution", True)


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


def default_device(device: torch.device | str) -> contextlib.AbstractContextManager[None]:
    return _setting("_xla_{}_default_device", str(device))


def numbers_as_constants() -> contextlib.AbstractContextManager[None]:
    """Builds Python numbers into the graph. torch_xla otherwise uploads all but 0 and 1."""
    return _setting("_{}_xla_all_numbers_special_scalars", True)


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    """Changes one of torch_xla's settings for a while. `name` has {} for "get" and "set"."""
    before, change = getattr(BINDINGS, name.format("get"))(), getattr(BINDINGS, name.format("set"))
    change(value)
    try:
        yield
    finally:
        change(before)
