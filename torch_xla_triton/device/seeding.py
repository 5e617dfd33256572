"""Sends PyTorch's and torch_xla's ways to seed, save and restore to our random state.

See Note [Random numbers]. PyTorch's functions must not start XLA, since a program may still call
`use_spmd` or `torch_xla.launch` after them.
"""

import contextlib
import functools
import secrets
import struct
from collections.abc import Iterator
from typing import Any

import torch
import torch_xla

from torch_xla_triton import _tensors
from torch_xla_triton.patching import Function, at_init, patch, replace
from torch_xla_triton.xla import graphs, random_state, xlac

Device = int | str | torch.device | None

_OWN_STATE = "We keep our own random state, since torch_xla's changes at every sync."
_SEED_ID = xlac.BINDINGS._get_seed_info_id()


@at_init()
def accept_generators() -> None:
    """`torch.Generator("xla")` would fail. It gives a CPU generator, which our operators take."""
    _tensors.give_cpu_generators()


def _stream(device: Device) -> random_state.Stream:
    index = device if isinstance(device, int | None) else torch.device(device or "xla").index
    return random_state.stream_of(
        torch_xla.device() if index is None else torch.device("xla", index)
    )


@replace(xlac.BINDINGS, "_xla_get_rng_seed", cause=_OWN_STATE)
@torch.compiler.disable
def get_state(device: Device = None) -> int:
    if not xlac.runtime_is_initialized():
        return random_state.state_before_start()
    return _stream(device).save()


@replace(xlac.BINDINGS, "_xla_set_rng_seed", cause=_OWN_STATE)
@torch.compiler.disable
def set_state(state: int, device: Device = None) -> None:
    if xlac.runtime_is_initialized():
        _stream(device).restore(int(state))
    else:
        random_state.seed_all(int(state))


@torch.compiler.disable
def manual_seed(seed: int, device: Device = None) -> None:
    if xlac.runtime_is_initialized():
        _stream(device).seed(int(seed))
    else:
        random_state.seed_all(int(seed))


@torch.compiler.disable
def manual_seed_all(seed: int) -> None:
    random_state.seed_all(int(seed))


def seed() -> None:
    manual_seed(secrets.randbits(64))


def seed_all() -> None:
    manual_seed_all(secrets.randbits(64))


def initial_seed() -> int:
    return _stream(None).initial_seed if xlac.runtime_is_initialized() else get_state()


def state_bytes(device: Device) -> bytes:
    return struct.pack("<Q", get_state(device))


def as_tensor(state: bytes) -> torch.Tensor:
    """`torch.tensor` would give a fake tensor while `torch.compile` traces."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def parts_of(state: torch.Tensor) -> tuple[bytes, bytes]:
    """CUDA's seed and offset, and XLA's seed. Either may be missing."""
    if state.dtype != torch.uint8 or state.numel() not in (8, 16, 24):
        raise RuntimeError(
            "set_rng_state takes the 8, 16 or 24 bytes that get_rng_state gives, not"
            f" {state.numel()} of {state.dtype}."
        )
    whole = bytes(state.flatten().tolist())
    return (b"", whole) if len(whole) == 8 else (whole[:16], whole[16:])


def get_rng_state(device: Device = None) -> torch.Tensor:
    return as_tensor(state_bytes(device))


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    cudas, xlas = parts_of(new_state)
    seed, offset = struct.unpack("<QQ", (xlas or cudas).ljust(16, b"\0"))
    set_state(seed + offset * random_state.STRIDE, device)


@torch.compiler.disable
def devices() -> range:
    return range(xlac.device_count() if xlac.runtime_is_initialized() else 1)


def get_rng_state_all() -> list[torch.Tensor]:
    return list(map(get_rng_state, devices()))


def set_rng_state_all(new_states: Any) -> None:
    new_states = list(new_states)
    if len(new_states) > 1:
        xlac.start_runtime()
    for device, state in zip(devices(), new_states, strict=False):
        set_rng_state(state, device)


@patch(torch.random, "fork_rng")
def fork_xla_too(fork_rng: Function) -> Function:
    """By default `fork_rng` saves and restores only the CPU's and CUDA's random states."""

    @functools.wraps(fork_rng)
    @contextlib.contextmanager
    def wrapper(devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any) -> Any:
        is_ours = devices is None and enabled and kwargs.get("device_type", "cuda") == "cuda"
        on_xla = _kept() if is_ours else contextlib.nullcontext()
        with on_xla, fork_rng(devices, enabled, *args, **kwargs):
            yield

    return wrapper


@contextlib.contextmanager
def _kept() -> Iterator[None]:
    had_started, states = xlac.runtime_is_initialized(), list(map(get_state, devices()))
    try:
        yield
    finally:
        for device, state in enumerate(states):
            set_state(state, device) if had_started else random_state.seed_all(state)


@patch("torch_xla.experimental.scan", "_scan_impl_flat")
@patch("torch_xla.experimental.gradient_accumulation", "_gradient_accumulation_impl")
def with_own_root(trace: Function) -> Function:
    """torch_xla traces a loop's body once and seeds each round, so its draws need one seed."""

    @functools.wraps(trace)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with random_state.under_one_root(torch_xla.device()):
            return trace(*args, **kwargs)

    return wrapper


@patch("torch_xla._dynamo.dynamo_bridge", "extract_compiled_graph", "extract_graph_helper")
def without_drawing(extract: Function) -> Function:
    """torch_xla's Dynamo graphs take a seed when they run, so tracing must not use up draws."""

    @functools.wraps(extract)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with random_state.drawing_from(random_state.Stream(torch_xla.device(), 0)):
            return extract(*args, **kwargs)

    return wrapper


@patch(xlac.BINDINGS, "_get_tensors_xla_device_data_node")
def call_the_root_a_seed(find_inputs: Function) -> Function:
    """torch_xla's loops and Dynamo graphs look for the seed among a graph's inputs by its id."""

    @functools.wraps(find_inputs)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        ids, inputs = find_inputs(*args, **kwargs)
        if (stream := random_state.stand_in()) is not None and stream.root is not None:
            root = graphs.tensor_id(stream.root)
            ids = [_SEED_ID if id == root else id for id in ids]
        return ids, inputs

    return wrapper


@replace(xlac.BINDINGS, "_get_base_seed_as_tensor", cause=_OWN_STATE)
def state_as_tensor(device: str) -> torch.Tensor:
    stream = _stream(device)
    return random_state.upload(stream.state, stream.device)
