"""`replay`: runs a step's graph again without tracing it again."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_xla
from torch.utils import _pytree as pytree

from torch_xla_triton.tensors import storage
from torch_xla_triton.xla import counters, graphs, xlac

_LARGEST_COMPARED = 64
_ORDERING_ROUNDS = 3


@dataclass
class _Recording:
    hash: bytes
    # Each parameter: a position among the state and arguments, a constant, or None for the seed.
    inputs: list[int | torch.Tensor | None]
    # The positions of the tensors that the last results replace.
    updated: list[int]
    # The step's return value, flattened, with None for each of the first results.
    leaves: list[tuple[Any] | None]
    structure: pytree.TreeSpec
    is_confirmed: bool = False

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        inputs = [
            graphs.current_seed(torch_xla.device())
            if source is None
            else tensors[source]
            if isinstance(source, int)
            else source
            for source in self.inputs
        ]
        results = iter(graphs.run(self.hash, inputs))
        leaves = [next(results) if leaf is None else leaf[0] for leaf in self.leaves]
        for position, result in zip(self.updated, results, strict=True):
            storage.overwrite(tensors[position], result)
        return pytree.tree_unflatten(leaves, self.structure)

    def repeats(self, earlier: "_Recording") -> bool:
        fields = [(r.hash, r.updated, r.leaves, r.structure) for r in (self, earlier)]
        return fields[0] == fields[1] and all(map(_same_input, self.inputs, earlier.inputs))


def _same_input(first: int | torch.Tensor | None, second: int | torch.Tensor | None) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and first == second
    if len(set(graphs.buffer_handles([first, second]))) == 1:
        return True
    # Python numbers are uploaded anew by each trace.
    return first.numel() <= _LARGEST_COMPARED and torch.equal(first.cpu(), second.cpu())


def replay(step: Callable[..., Any], state: Iterable[torch.Tensor]) -> Callable[..., Any]:
    """A version of `step` that runs as one graph, and skips Python once that graph has settled.

    `step` is traced until two calls with the same argument shapes, one after the other, give the
    same graph. From then on it is not called. As in a CUDA graph, Python values are then frozen,
    and so are tensors that are neither arguments nor in `state`.

    Args:
        step: Takes and returns XLA tensors, or containers of them. It must not read a value on the
            host, and must leave no tensor behind but its results and `state`.
        state: The tensors that `step` updates in place, or that change between calls.

    Example:
        >>> total = torch.zeros(2, device="xla")
        >>> add = torch_xla_triton.replay(lambda x: total.add_(x).sum(), [total])
        >>> [add(torch.ones(2, device="xla")).item() for _ in range(4)]
        [2.0, 4.0, 6.0, 8.0]
    """
    kept = list({id(tensor): tensor for tensor in state}.values())
    if torch_xla.runtime.is_spmd():
        raise NotImplementedError("replay does not work under SPMD.")
    recordings: dict[Hashable, _Recording] = {}

    @functools.wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [*kept, *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))]
        if not all(map(storage.is_lazy, tensors)):
            raise ValueError("replay: every tensor among the state and arguments must be on XLA.")
        if len({id(tensor.untyped_storage()) for tensor in tensors}) < len(tensors):
            raise ValueError("replay: no two of the state and arguments may share memory.")
        for tensor in tensors:
            storage.unwrap(tensor)  # Brings an alias up to date, for the sync to compute.
        torch_xla.sync()

        key = structure, tuple(map(_describe, (*kept, *leaves)))
        recording = recordings.get(key)
        if recording is not None and recording.is_confirmed:
            counters.add("TritonReplays")
        else:
            earlier = recording
            recording = _record(functools.partial(step, *args, **kwargs), tensors, len(kept))
            recording.is_confirmed = earlier is not None and recording.repeats(earlier)
            recordings[key] = recording
        return recording.run(tensors)

    return run


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
    return type(leaf), leaf


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _separate_buffers(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Gives each tensor a buffer of its own, and returns their handles.

    torch_xla shares a buffer between equal scalars, and between the two sides of a `copy_`.
    """
    xlac.wait_for_device()
    handles = graphs.buffer_handles(tensors)
    for tensor, handle in zip(tensors, handles, strict=True):
        if tensor.dim() == 0 or handles.count(handle) > 1:
            storage.overwrite(tensor, _copy(tensor))
    torch_xla.sync()
    xlac.wait_for_device()
    return graphs.buffer_handles(tensors)


def _record(step: Callable[[], Any], tensors: list[torch.Tensor], state_count: int) -> _Recording:
    """Traces and compiles `step`, and leaves `tensors` as they were."""
    handles = _separate_buffers(tensors)
    originals = list(map(_copy, tensors))

    def changed() -> list[int]:
        pending = xlac.are_pending(tensors)
        return [
            i
            for i, tensor in enumerate(tensors)
            if pending[i] or graphs.buffer_handles([tensor]) != [handles[i]]
        ]

    with graphs.tracing_only():
        try:
            leaves, structure = pytree.tree_flatten(step())
            updated = changed()
            returned = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            if not all(map(storage.is_lazy, returned)) or not (updated or returned):
                raise ValueError("replay: the step must update or return tensors, all on XLA.")
            leaves = [None if isinstance(leaf, torch.Tensor) else (leaf,) for leaf in leaves]
            returned = list(map(_copy, returned))
            new_values = {position: _copy(tensors[position]) for position in updated}
        finally:
            for position in changed():
                storage.overwrite(tensors[position], originals[position])

    positions = {handle: position for position, handle in enumerate(handles)}

    def parameters() -> list[int | torch.Tensor | None]:
        found = graphs.inputs_of([*returned, *(new_values[position] for position in updated)])
        return [p if p is None else positions.get(graphs.buffer_handles([p])[0], p) for p in found]

    # XLA pairs donated parameters with results of their size in order, and copies where that is not
    # the tensor's own buffer. The order of the results in turn changes that of the parameters.
    for _ in range(_ORDERING_ROUNDS):
        order = {
            source: rank for rank, source in enumerate(parameters()) if isinstance(source, int)
        }
        updated.sort(key=lambda position: order.get(position, len(order)))
    inputs = parameters()
    # Donating a buffer destroys it. torch_xla caches the buffers of scalars and hands one to every
    # tensor of that value, so a scalar's is never donated.
    donated = [originals[i] for i in updated if i < state_count and tensors[i].dim() > 0]
    graph = graphs.compile_graph([*returned, *(new_values[i] for i in updated)], donated)
    returned.clear()
    new_values.clear()
    if left := graphs.pending_shapes():
        raise ValueError(
            f"replay: the step leaves tensors behind, such as {left[:4]}. Add them to `state`,"
            " return them, or drop them, as zero_grad() does."
        )
    return _Recording(graph, inputs, updated, leaves, structure)
