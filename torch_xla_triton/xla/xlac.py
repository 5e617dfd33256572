"""torch_xla's private API, apart from what graphs.py needs to run a graph again."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla
from torch_xla.core import xla_builder
from torch_xla.experimental import plugins

from torch_xla_triton import _tensors

BINDINGS = torch_xla._XLAC

# The binding with which `xm.save` reads a list of tensors.
READ_ALL = "_xla_get_cpu_tensors"

runtime_is_initialized = BINDINGS._xla_runtime_is_initialized
increment_counter = BINDINGS._xla_increment_counter
element_type = BINDINGS._get_xla_tensor_shape_type
sharding_of = BINDINGS._get_xla_sharding_spec
may_execute = BINDINGS._get_allow_execution
is_placeholder = BINDINGS._is_placecholder
start_runtime = BINDINGS._init_computation_client

# The `op_type` of the instruction that marks a check. See Note [Checks].
CHECK = "check_on_device"
# How a serialized instruction's opcode starts.
_OPCODE_TAG = 0x12
_COLLECTIVES = b"all-reduce all-gather all-to-all reduce-scatter collective-permute".split()
# The names of the nodes that hold a model.
_OF_TORCH_COMPILE = ("compiled", "padded")

_user_computation = BINDINGS._xla_user_computation
_counter_value = BINDINGS._xla_counter_value
# Taken before they are patched.
_wait_for_device, read_all = BINDINGS._xla_wait_device_ops, getattr(BINDINGS, READ_ALL)


def registered_devices() -> Sequence[str]:
    return list(plugins._plugin_registry)


def device_count() -> int:
    return len(BINDINGS._xla_get_devices())


def with_index(device: torch.device) -> torch.device:
    return torch_xla.device() if device.index is None else device


def graphs_run() -> int:
    """Changes whenever a sync or a read runs a graph."""
    return (_counter_value("CachedCompile") or 0) + (_counter_value("UncachedCompile") or 0)


def computation_from_proto(name: str, module: bytes) -> Any:
    """What `apply_computation` takes, from an HloModuleProto.

    A lazy node shows only its computation's name, so that also says what Note [Cuts] needs to know.
    """

    def count(*opcodes: bytes) -> int:
        return sum(module.count(bytes([_OPCODE_TAG, len(opcode)]) + opcode) for opcode in opcodes)

    facts = (
        f"products={count(b'dot', b'convolution')} launches={count(b'custom-call')}"
        f" collectives={count(*_COLLECTIVES)} compiled={int(name in _OF_TORCH_COMPILE)}"
        f" checks={module.count(CHECK.encode())}"
    )
    return BINDINGS._xla_op_computation_from_module_proto(f"{name} {facts}", module)


def _add_and_run_node(
    operation: str, operands: Sequence[torch.Tensor], computation: Any
) -> list[torch.Tensor]:
    # Eager mode would run the node once for each of its results.
    with torch_xla.experimental.eager_mode_context(False):
        results = _user_computation(operation, operands, computation)
    compute(results)
    return results


def convert(tensor: torch.Tensor, type_name: str) -> torch.Tensor:
    """Some operators leave a tensor in another XLA type than its dtype says.

    Pooling's indices, for one, are `torch.int64` but held as u32.
    """
    builder = xla_builder.create_builder("convert")
    value = xla_builder.mkparam(builder, 0, xla_builder.tensor_shape(tensor))
    return _user_computation("xla::convert", [tensor], value.cast(type_name).build("convert"))[0]


_lazy_graph = functools.partial(
    _tensors.LazyGraph,
    element_type=element_type,
    convert=convert,
    in_eager_mode=BINDINGS._get_use_eager_mode,
    add_node=_user_computation,
    add_and_run_node=_add_and_run_node,
)
lazy_graph = _lazy_graph(operation="xla::custom_call")
# Adds one lazy node, whose hash covers the whole computation.
apply_computation = lazy_graph.apply
# The same for a check, which unlike a launch may run twice.
apply_check = _lazy_graph(operation="xla::check").apply


def scalar(builder: Any, value: float, type_name: str) -> Any:
    """A constant in a computation. `Op.scalar` would make it on PyTorch's default device."""
    dtype = xla_builder.Op.to_torch_type(type_name)
    return xla_builder.Op.constant(builder, torch.tensor(value, dtype=dtype, device="cpu"))


def iota(shape: Sequence[int], like: torch.Tensor, type_name: str = "s32") -> torch.Tensor:
    """Each element's position. `torch.arange` would put all its values into the HLO."""
    builder = xla_builder.create_builder("iota")
    xla_builder.mkparam(builder, 0, xla_builder.tensor_shape(like))
    count = xla_builder.Op.iota(builder, xla_builder.mkshape(type_name, [math.prod(shape)]), 0)
    return _user_computation("xla::iota", [like], count.reshape(list(shape)).build("iota"))[0]


def behind_barrier(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies that XLA cannot tell are equal to `tensors`, and that are all ready before any is."""
    copies = [tensor.detach().clone() for tensor in tensors]
    BINDINGS._xla_optimization_barrier_(copies)
    return copies


# Runs what the tensors depend on. See Note [What runs].
compute = _tensors.compute


def can_compute(tensors: Sequence[torch.Tensor]) -> bool:
    """False where the graph may not be cut, or where its inputs are placeholders."""
    if not may_execute() or torch_xla.runtime.is_spmd():
        return False
    wait_for_device()
    try:
        _, inputs = BINDINGS._get_tensors_xla_device_data_node(tensors)
    except RuntimeError:
        return False
    return not any(map(is_placeholder, inputs))


def are_pending(tensors: Sequence[torch.Tensor]) -> list[bool]:
    return BINDINGS._check_tensor_need_materialization(tensors)


def wait_for_device() -> None:
    if runtime_is_initialized():
        _wait_for_device([])


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Unlike `to`, never builds the value into the graph, so a new value compiles nothing."""
    return BINDINGS._xla_tensors_from_aten([tensor], [str(device)])[0]
