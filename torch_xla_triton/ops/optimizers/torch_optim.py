"""PyTorch's `Adam`, `AdamW` and `SGD`, whatever their `foreach`, `fused` and `capturable`.

Each step calls a function of its module with lists of tensors. For XLA tensors that function would
trace a dozen operators for each parameter, in the parameter's own dtype.
"""

import contextvars
import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_xla

from torch_xla_triton import _tensors
from torch_xla_triton.ops.optimizers import turns, updates
from torch_xla_triton.patching import Function, patch
from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import xlac

Tensors = Sequence[torch.Tensor]
# The keys are those of a parameter group.
Settings = Mapping[str, Any]


class Upload(NamedTuple):
    """The numbers that one step has sent to the device."""

    tensor: torch.Tensor
    # One of the parameters of the group that the step was for.
    parameter: torch.Tensor
    # What the next step would send, given that group.
    next_tensor: Callable[[Settings], torch.Tensor]
    # The group's step counts that are kept on the host, and go up by one in every step.
    counts: Tensors


# While this holds a list, each step adds its upload.
uploads: contextvars.ContextVar[list[Upload] | None] = contextvars.ContextVar(
    "uploads", default=None
)


# _tensors.pyi describes these.
are_plain = _tensors.are_plain_floats
advance = _tensors.advance_counts


def _is_on_xla(value: Any) -> bool:
    return getattr(value, "is_xla", False)


def _settings_tensor(
    numbers: Callable[[Settings], tuple[list[Any], list[float]]],
    settings: Settings,
    parameter: torch.Tensor,
    counts: Tensors = (),
) -> torch.Tensor:
    """`numbers` gives those of the group, and one for each parameter."""

    def upload(values: list[Any]) -> torch.Tensor:
        floats = [v if type(v) is float else 0.0 if _is_on_xla(v) else float(v) for v in values]
        return xlac.upload(torch.from_numpy(np.array(floats)), parameter.device)

    values, own = numbers(settings)
    recorded = uploads.get()
    # Numbers that are equal now may differ when a recorded step runs again.
    tensor = upload(values + (updates.shortened(own) if recorded is None else own))
    if recorded is not None:
        recorded.append(Upload(tensor, parameter, lambda g: upload(add(*numbers(g))), counts))
    for position, value in enumerate(values):
        if type(value) is not float and _is_on_xla(value):
            tensor = tensor.select_scatter(value.reshape(()).double(), 0, position)
    return tensor


def _compute_new_state(new: Tensors) -> None:
    """As constants, the zeros of new state would give the first step a graph of its own."""
    if new and xlac.may_execute() and not torch_xla.runtime.is_spmd():
        xlac.compute(new)


def _scaling(call: Settings, device: torch.device) -> updates.Scaling:
    given = call["grad_scale"], call["found_inf"]
    return updates.Scaling(*(None if value is None else value.to(device) for value in given))


def _unscale(grads: Tensors, scaling: updates.Scaling) -> None:
    if scaling.scale is not None:
        updates.scale(list(grads), grads, 1 / scaling.scale)


def _place_counts(steps: Tensors, call: Settings, device: torch.device) -> None:
    """`fused=True` counts on the device, where each count costs as much tracing as a parameter.

    Only a GradScaler needs them there, since the device alone knows whether it skipped a step.
    """
    may_read = xlac.may_execute() and not torch_xla.runtime.is_spmd() and not call["capturable"]
    on_host = call["found_inf"] is None and (may_read or not any(map(storage.is_on_xla, steps)))
    if misplaced := [step for step in steps if storage.is_on_xla(step) == on_host]:
        if on_host:
            moved = [count.clone() for count in torch.stack(misplaced).cpu()]
        else:
            moved = [xlac.upload(step, device) for step in misplaced]
        for step, value in zip(misplaced, moved, strict=True):
            torch._C._swap_tensor_impl(step, value)


def _adam(call: Settings, members: list[int], earlier: list[int]) -> Tensors:
    names = ["params", "exp_avgs", "exp_avg_sqs", *["max_exp_avg_sqs"] * bool(call["amsgrad"])]
    states = [*zip(*([call[name][i] for i in members] for name in names), strict=True)]
    grads, steps = ([call[name][i] for i in members] for name in ("grads", "state_steps"))
    _place_counts(steps, call, grads[0].device)
    counts, on_host = (steps, []) if steps[0].is_xla else ([], steps)
    new = [i for i, state in enumerate(states) if not storage.was_written(state[1])]
    _compute_new_state([tensor for i in new for tensor in (*states[i][1:], *counts[i : i + 1])])

    # A parameter that is listed twice takes two steps.
    taken = Counter(id(call["state_steps"][i]) for i in earlier)

    def numbers(group: Settings) -> tuple[list[Any], list[float]]:
        values = [group["lr"], *group["betas"], group["eps"], group["weight_decay"]]
        before = zip(_tensors.read_counts(on_host), map(id, on_host), strict=True)
        return values, [count + 1 + taken.get(key, 0) for count, key in before]

    first, group = states[0][0], {**call, "betas": (call["beta1"], call["beta2"])}
    settings = _settings_tensor(numbers, group, first, on_host)
    scaling = _scaling(call, first.device)
    flags = bool(call["decoupled_weight_decay"]), bool(call["maximize"])
    targets = [*itertools.chain.from_iterable(states), *counts]
    updates.adam(targets, settings, states, grads, counts, scaling, *flags)
    _unscale(grads, scaling)
    return on_host


def _sgd(call: Settings, members: list[int], earlier: list[int]) -> Tensors:
    parameters, buffers = call["params"], call["momentum_buffer_list"]
    has_momentum = bool(call["momentum"] != 0)
    # A new buffer starts as the gradient itself: as zeros would with no dampening.
    new = {i for i in members if has_momentum and buffers[i] is None}
    for i in new:
        buffers[i] = torch.zeros_like(parameters[i])
    _compute_new_state([buffers[i] for i in new])
    states = [[parameters[i], buffers[i]] if has_momentum else [parameters[i]] for i in members]
    grads = [call["d_p_list"][i] for i in members]

    def numbers(group: Settings) -> tuple[list[Any], list[float]]:
        dampenings = [0.0 if i in new else group["dampening"] for i in members]
        new.clear()
        return [group["lr"], group["momentum"], group["weight_decay"]], dampenings

    first = states[0][0]
    settings, scaling = _settings_tensor(numbers, call, first), _scaling(call, first.device)
    flags = bool(call["nesterov"]), bool(call["maximize"])
    updates.sgd([*itertools.chain.from_iterable(states)], settings, states, grads, scaling, *flags)
    _unscale(grads, scaling)
    return ()


def _route(
    original: Function, update: Callable[[Settings, list[int], list[int]], Tensors]
) -> Function:
    """`update` takes the positions of its parameters and of earlier ones. It gives step counts."""
    signature = inspect.signature(original)

    @torch.compiler.disable
    def on_xla(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        parameters, grads = bound.args[:2]
        is_differentiable = torch.is_grad_enabled() and any(p.requires_grad for p in parameters)
        if is_differentiable or not are_plain([*parameters, *grads]):
            return original(*args, **kwargs)
        earlier: list[int] = []
        counts: list[torch.Tensor] = []
        for turn in turns.divide(parameters, grads):
            by_device = defaultdict(list)
            for position in turn:
                by_device[parameters[position].get_device()].append(position)
            for members in by_device.values():
                counts += update(bound.arguments, members, earlier)
            earlier += turn
        advance(counts)

    @functools.wraps(original)
    def wrapper(params: Tensors, *args: Any, **kwargs: Any) -> None:
        is_ours = params and params[0].device.type == "xla" and not kwargs.get("differentiable")
        return (on_xla if is_ours else original)(params, *args, **kwargs)

    return wrapper


@patch("torch.optim.adam", "adam")
@patch("torch.optim.adamw", "adam")
def _route_adam(adam: Function) -> Function:
    """PyTorch's Adam would trace a dozen operators for each parameter. Here all are one node."""
    return _route(adam, _adam)


@patch("torch.optim.sgd", "sgd")
def _route_sgd(sgd: Function) -> Function:
    """PyTorch's SGD would trace several operators for each parameter. Here all are one node."""
    return _route(sgd, _sgd)


@patch("torch.optim.adam", "_device_dtype_check_for_fused")
@patch("torch.optim.sgd", "_device_dtype_check_for_fused")
def allow_fused(check_device: Function) -> Function:
    """`fused=True` refuses XLA tensors."""

    @functools.wraps(check_device)
    def wrapper(parameter: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if not (parameter.device.type == "xla" and parameter.is_floating_point()):
            check_device(parameter, *args, **kwargs)

    return wrapper
