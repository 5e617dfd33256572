"""Custom calls to users' own handlers."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch_xla

from torch_xla_triton.compile.kernels import operators
from torch_xla_triton.runtime import backend
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla.arrays import Array, dtype_problem
from torch_xla_triton.xla.attributes import format_attributes
from torch_xla_triton.xla.custom_call import CustomCall

Layouts = Sequence[Sequence[int] | None] | None

_STAGES = ("instantiate", "prepare", "initialize", "execute")
_legacy_targets: set[str] = set()
_lock = threading.Lock()


def _running_backend() -> backend.Backend:
    if not backend.is_started():
        torch_xla.device()  # Starts it, if PJRT_DEVICE names one.
    if not backend.is_started():
        raise RuntimeError("Call torch_xla_triton.init() first, before any XLA tensor exists.")
    return backend.current()


def is_legacy(target: str) -> bool:
    return target in _legacy_targets


def register_custom_call_target(name: str, handler: Any, *, legacy: bool = False) -> None:
    """Registers a handler with the running back end, for `custom_call`.

    Args:
        name: The target's name.
        handler: A PyCapsule around an XLA FFI handler. On the GPU it may be a dict of them by
            stage: "instantiate", "prepare", "initialize" and "execute", the last required.
        legacy: The capsule holds `void(stream, void** buffers, const char* opaque, size_t)`
            instead. `buffers` has the inputs, then the outputs. On the host the stream is null.

    Example:
        examples/custom_call/scale.py has `build` and `capsule`::

            library = build(Path("scale.cu"))
            register_custom_call_target("scale", capsule(library.scale_handler))
    """
    stages = dict(handler) if isinstance(handler, Mapping) and not legacy else {"execute": handler}
    if "execute" not in stages or not set(stages) <= set(_STAGES):
        raise ValueError(
            f"Custom call '{name}' has stages {list(stages)}: use {_STAGES}, the last required."
        )
    for capsule in stages.values():
        if type(capsule).__name__ != "PyCapsule":
            raise TypeError(
                f"Custom call '{name}' needs a PyCapsule, not {type(capsule).__name__}."
            )
    running = _running_backend()
    with _lock:
        if legacy:
            running.plugin.register_legacy_function(name, handler, running.on_gpu)
            _legacy_targets.add(name)
        else:
            running.plugin.register_handler(name, *map(stages.get, _STAGES))


def custom_call(
    target: str,
    inputs: Sequence[torch.Tensor],
    out: Any,
    *,
    attributes: Mapping[str, Any] | None = None,
    aliases: Mapping[int, int] | None = None,
    input_layouts: Layouts = None,
    output_layouts: Layouts = None,
    has_side_effect: bool = False,
) -> Any:
    """Calls a registered handler inside the graph and returns its outputs. It has no gradient.

    Args:
        target: The name given to `register_custom_call_target`.
        inputs: XLA tensors on one device. They are never changed.
        out: As for `triton_call`: something with a `shape` and a `dtype`, or a list of them.
        attributes: Bools, strings, bytes, dicts, numbers and flat sequences of numbers. An int is
            64 bits and so is a float; NumPy's types give others. A legacy function takes just one,
            `opaque`.
        aliases: Maps an input's position to that of the output that starts as a copy of it. XLA
            reuses the input's memory where it can.
        input_layouts: For each input, its dimensions from the slowest in memory to the fastest, or
            None for row-major.
        output_layouts: The same for each output.
        has_side_effect: Keeps XLA from merging equal calls. An unused call is still dropped.

    Example:
        With a handler that takes one buffer, gives one, and has a float attribute::

            y = custom_call("scale", [x], out=x, attributes={"factor": np.float32(2)})
    """
    _running_backend()
    name = f"Custom call '{target}'"
    is_single = hasattr(out, "dtype")
    for position, tensor in enumerate(inputs):
        if (
            not isinstance(tensor, torch.Tensor)
            or not storage.is_on_xla(tensor)
            or tensor.device != inputs[0].device
        ):
            raise ValueError(
                f"{name}: input {position} must be an XLA tensor, on the device of input 0."
            )
    operands = _arrays(f"{name}: input", inputs, input_layouts)
    results = _arrays(f"{name}: output", [out] if is_single else out, output_layouts)
    if not results:
        raise ValueError(f"{name} needs at least one output.")
    pairs = tuple(sorted((aliases or {}).items()))
    for operand, result in pairs:
        is_unique = [other for _, other in pairs].count(result) == 1
        if (
            not (is_unique and 0 <= operand < len(operands) and 0 <= result < len(results))
            or operands[operand] != results[result]
        ):
            raise ValueError(
                f"{name}: input {operand} cannot alias output {result}. Both must exist, have the"
                " same shape, dtype and layout, and alias nothing else."
            )

    attributes = dict(attributes or {})
    if is_legacy(target):
        if set(attributes) - {"opaque"} or not isinstance(
            attributes.setdefault("opaque", b""), str | bytes
        ):
            raise ValueError(
                f"{name} is a legacy function, whose one attribute is 'opaque', in bytes."
            )
        attributes["function"] = target
    try:
        config = format_attributes(attributes)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None

    anchor = None if inputs else Array((1,), torch.uint8)
    call = CustomCall(target, target, operands, results, config, pairs, has_side_effect, anchor)
    tensors = list(inputs) or [torch.empty(1, dtype=torch.uint8, device=torch_xla.device())]
    outputs = operators.trace(call, tensors) if storage.is_traced(tensors[0]) else call(tensors)
    outputs = [operators.forbid_gradient(output, inputs, name) for output in outputs]
    return outputs[0] if is_single else tuple(outputs)


def _arrays(what: str, templates: Sequence[Any], layouts: Layouts) -> tuple[Array, ...]:
    if layouts is not None and len(layouts) != len(templates):
        raise ValueError(f"{what}s number {len(templates)}, but their layouts {len(layouts)}.")
    arrays = []
    for position, template in enumerate(templates):
        shape = tuple(map(int, template.shape))
        row_major = tuple(range(len(shape)))
        order = tuple(layouts[position] or row_major) if layouts else row_major
        if tuple(sorted(order)) != row_major:
            raise ValueError(
                f"{what} {position} has {len(shape)} dimensions, but the layout {order}."
            )
        if problem := dtype_problem(template.dtype) or (
            min(shape, default=0) < 0 and f"has the shape {shape}"
        ):
            raise TypeError(f"{what} {position} {problem}.")
        arrays.append(Array(shape, template.dtype, order))
    return tuple(arrays)
