"""Finds what one traced call of a step reads and writes, and makes a Recording of it."""

import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch_xla
from torch.utils import _pytree as pytree

from torch_xla_triton import _tensors
from torch_xla_triton.launch.tables import contents
from torch_xla_triton.steps import shared_results
from torch_xla_triton.steps.recording import Leaf, Place, Recording, held
from torch_xla_triton.steps.shared_results import View
from torch_xla_triton.steps.table_guards import TableGuards
from torch_xla_triton.tensors import positions, storage
from torch_xla_triton.xla import checks, graphs, random_state, xlac

# The values of scalars that have buffers of their own. Copying them for every recording would be a
# new graph each time, since recordings and their callers keep more and more scalars.
_separate_scalars: set[int] = set()


def _value_id(tensor: torch.Tensor) -> int:
    return graphs.tensor_id(storage.unwrap(tensor))


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _in_a_new_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """A sync may let a plain copy go on sharing its source's buffer."""
    if tensor.dim() == 0:
        # That compiles nothing. A scalar that follows from a failed check cannot be read.
        with contextlib.suppress(RuntimeError):
            return xlac.upload(tensor.detach().cpu(), tensor.device)
    return xlac.behind_barrier([tensor])[0]


def live_objects(*kinds: type) -> list[Any]:
    return list(map(held, _tensors.live_objects(kinds)))


def _handle(tensor: torch.Tensor) -> int | None:
    """None for a tensor whose graph has failed."""
    try:
        return graphs.buffer_handles([tensor])[0]
    except RuntimeError:
        return None


class _Value(NamedTuple):
    """What a tensor held before the step."""

    handle: int | None
    itself: torch.Tensor
    # A few of torch_xla's functions change `itself` in place, so a copy is kept too.
    copy: torch.Tensor

    def intact(self) -> torch.Tensor:
        """The old value. `itself` is preferred, since a sync would give the copy a new buffer."""
        is_changed = xlac.are_pending([self.itself])[0] or _handle(self.itself) != self.handle
        return self.copy if is_changed else self.itself


class Recorder:
    """Knows every XLA tensor that is alive, so that it can tell which a step reads and writes."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        checks.read_assertions()  # Earlier ones are no part of the step.
        gc.collect()
        self._given, self._tables = given, TableGuards()
        device = torch_xla.device()
        alive = [
            tensor
            for tensor in live_objects(torch.Tensor)
            if type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and storage.is_lazy(tensor)
            and tensor.device == device
        ]
        xlac.compute([tensor for tensor in given if _tensors.is_set_aside(tensor)])
        # Computing one of these could fail again. See Note [Failed graphs].
        self._set_aside = {
            id(tensor.untyped_storage()): (whole := storage.base_of(tensor), storage.unwrap(whole))
            for tensor in filter(_tensors.is_set_aside, alive)
        }
        alive = [tensor for tensor in alive if not _tensors.is_set_aside(tensor)]
        # The first place to be listed for a storage is the one that later calls look in.
        found = [(Place(position), tensor) for position, tensor in enumerate(given)]
        places = {id(tensor): position for position, tensor in enumerate(given)}
        self._grads = [
            (Place(places.get(id(tensor), weakref.ref(tensor))), tensor, tensor.grad)
            for tensor in alive
            if tensor.requires_grad and tensor.is_leaf
        ]
        found += [(Place(p.owner, "grad"), grad) for p, _, grad in self._grads if grad is not None]
        alive.sort(key=lambda tensor: (not storage.is_like_base(tensor), not tensor.requires_grad))
        found += [(Place(weakref.ref(tensor)), tensor) for tensor in alive]

        self._bases: dict[int, tuple[Place, torch.Tensor]] = {}
        self._owners: dict[int, tuple[Place, torch.Tensor]] = {}
        # A step takes a waiting piece from its base. See Note [Positions].
        valued = found[: len(given)]
        valued += [pair for pair in found[len(given) :] if not positions.is_waiting_piece(pair[1])]
        for _, tensor in valued:
            storage.unwrap(tensor)
        for place, tensor in found:
            if (key := id(tensor.untyped_storage())) not in self._bases:
                self._owners[key] = place, tensor
                is_base = storage.is_like_base(tensor) or place.part == "grad"
                base = (
                    (place, tensor)
                    if is_base
                    else (Place(place.owner, "base"), storage.base_of(tensor))
                )
                self._bases[key] = base
                storage.unwrap(base[1])
        self._separate_buffers([tensor for _, tensor in valued])

        self._by_handle: dict[int | None, tuple[Place, torch.Tensor]] = {}
        for place, tensor in (*self._bases.values(), *valued):
            self._by_handle.setdefault(_handle(tensor), (place, tensor))
        self._before = {
            key: _Value(_handle(base), storage.wrap(storage.unwrap(base)), _copy_of(base))
            for key, (_, base) in self._bases.items()
            if _handle(base) is not None
        }

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The step is called inside this."""
        with (
            graphs.tracing_only(),
            positions.mode(positions.Mode.ONE_GRAPH),
            contents.reported_to(self._guard_tables),
            random_state.under_one_root(torch_xla.device()) as self._random,
        ):
            self._first_state = self._random.state
            yield

    def _guard_tables(self, _: Any, tables: contents.Contents) -> None:
        self._tables.add(
            tables,
            lambda buffer: self._by_handle.get(_handle(buffer)),
            lambda tensor: self._bases.get(id(tensor.untyped_storage())),
        )

    def sets_random_state(self) -> bool:
        """Restoring a state that the step saved itself, as checkpointing does, does not count."""
        return self._random.was_seeded

    def _separate_buffers(self, aliases: list[torch.Tensor]) -> None:
        """Inputs are identified by their buffers, so equal scalars must stop sharing one."""
        torch_xla.sync()
        bases = [base for _, base in self._bases.values()]
        # The sync does not compute the pending tensors of other threads.
        xlac.compute(
            [
                t
                for t, is_pending in zip(aliases, xlac.are_pending(aliases), strict=True)
                if is_pending
            ]
        )
        xlac.wait_for_device()
        handles = list(map(_handle, bases))
        counts = Counter(handles)
        separate = set()
        for base, handle in zip(bases, handles, strict=True):
            is_new_scalar = base.dim() == 0 and _value_id(base) not in _separate_scalars
            if handle is not None and (is_new_scalar or counts[handle] > 1):
                storage.overwrite(base, _in_a_new_buffer(base))
            if handle is not None and base.dim() == 0:
                separate.add(_value_id(base))
        _separate_scalars.clear()
        _separate_scalars.update(separate)
        for alias in aliases:
            storage.unwrap(alias)
        torch_xla.sync()
        xlac.wait_for_device()

    def _written(self) -> list[int]:
        bases = [storage.unwrap(self._bases[key][1]) for key in self._before]
        return [
            key
            for key, base, is_pending in zip(
                self._before, bases, xlac.are_pending(bases), strict=True
            )
            if is_pending or _handle(base) != self._before[key].handle
        ]

    def has_effects(self) -> bool:
        return bool(self._written()) or any(t.grad is not grad for _, t, grad in self._grads)

    def undo(self) -> None:
        checks.swap_assertions(None)
        if self._random.count:
            random_state.stream_of(self._random.device).restore(self._first_state)
        written = set(self._written())
        for key in written:
            storage.overwrite(self._bases[key][1], self._before[key].intact())
        for _, tensor, grad in self._grads:
            if tensor.grad is not grad:
                tensor.grad = grad
        # An alias keeps the step's value until it is next used, and a sync would compute that.
        for tensor in live_objects(torch.Tensor) if written else ():
            if storage.is_lazy(tensor) and id(tensor.untyped_storage()) in written:
                is_waiting = positions.is_waiting_piece(tensor)
                (storage.drop_old_values if is_waiting else storage.unwrap)(tensor)

    def uses_set_aside(self, returned: Sequence[torch.Tensor]) -> bool:
        """Whether the step uses a tensor of a failed graph, which has no buffer to be an input."""
        if not self._set_aside:
            return False
        bases, values = zip(*self._set_aside.values(), strict=True)
        results = [*returned, *(self._bases[key][1] for key in self._written())]
        results += [tensor.grad for _, tensor, _ in self._grads if tensor.grad is not None]
        return not all(map(_tensors.is_set_aside, bases)) or _tensors.depends_on(results, values)

    def leftovers(self, returned: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that the step has made, and kept somewhere other than in a `grad`."""
        gc.collect()
        kept = (*returned, checks.assertions(), *(tensor.grad for _, tensor, _ in self._grads))
        known = {id(tensor.untyped_storage()) for tensor in kept if tensor is not None}
        known |= {*self._bases, *self._set_aside}
        for old in self._before.values():
            known |= {id(old.itself.untyped_storage()), id(old.copy.untyped_storage())}
        # `gc.get_objects` omits frozen objects, but the step's new tensors cannot be frozen.
        tensors = (held(each) for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        new = [
            tensor
            for tensor in tensors
            if storage.is_lazy(tensor) and id(tensor.untyped_storage()) not in known
        ]
        return [t for t, is_pending in zip(new, xlac.are_pending(new), strict=True) if is_pending]

    def _find_views(
        self, returned: list[Any], leaves: list[Leaf], number: Callable[[Place, torch.Tensor], int]
    ) -> list[torch.Tensor]:
        """Puts a View in `leaves` for each result that is one. Returns the new storages viewed."""
        new = {}
        for position, result in enumerate(returned):
            if not shared_results.can_be_view(result):
                continue
            if (old := self._owners.get(id(result.untyped_storage()))) is None:
                new[position] = result
            elif shared_results.can_be_view(old[1]):
                leaves[position] = View.of(result, old[1], number(*old), is_new=False)
        memories = shared_results.memories_of(list(new.values()))
        for position, result in new.items():
            if (key := id(result.untyped_storage())) in memories:
                source = list(memories).index(key)
                leaves[position] = View.of(result, memories[key], source, is_new=True)
        return list(memories.values())

    def finish(
        self,
        result: Any,
        uploads: Sequence[torch.Tensor],
        consumed: Sequence[torch.Tensor],
        keeps_aliases: bool,
    ) -> Recording:
        """Compiles what the step did, and undoes it.

        Each run takes new `uploads` after its arguments. It destroys the arguments that stand
        where `consumed` did. Without `keeps_aliases`, every returned tensor is a copy.
        """
        used: dict[tuple[int, str], tuple[int, Place, torch.Tensor]] = {}

        def number(place: Place, tensor: torch.Tensor) -> int:
            return used.setdefault(place.identity, (len(used), place, tensor))[0]

        returned, structure = pytree.tree_flatten(result)
        leaves: list[Leaf] = [None if isinstance(r, torch.Tensor) else (r,) for r in returned]
        memories = self._find_views(returned, leaves, number) if keeps_aliases else []
        copied = [each for each, leaf in zip(returned, leaves, strict=True) if leaf is None]
        written = self._written()
        if not (memories or copied or written):  # A graph needs a result.
            memories = [each for each in returned if isinstance(each, torch.Tensor)][:1]
        results = list(map(_copy_of, [*memories, *copied]))
        replaced = [(place, t.grad) for place, t, grad in self._grads if t.grad is not grad]
        results += [_copy_of(grad) for _, grad in replaced if grad is not None]
        strides = [result.stride() for result in results]
        results += [_copy_of(self._bases[key][1]) for key in written]
        results = checks.after(checks.swap_assertions(None), results)
        if (report := _tensors.report_for(results)) is not None:
            results.append(report)
        # Scalars and arguments are not donated, since they would mostly have to be copied first:
        # torch_xla shares one buffer between equal scalars, and arguments may be new in each call.
        donated = [
            self._before[key].copy
            for key in written
            if self._before[key].copy.dim() and not isinstance(self._bases[key][0].owner, int)
        ]
        for position, upload in enumerate(uploads, len(self._given)):
            self._by_handle[_handle(upload)] = Place(position), upload

        parameters = graphs.inputs_of(results)
        donors = set(map(_handle, [*donated, *consumed]))

        def source(parameter: torch.Tensor) -> int | torch.Tensor | None:
            if self._random.root is not None and _handle(parameter) == _handle(self._random.root):
                return None
            known = self._by_handle.get(_handle(parameter))
            return parameter if known is None else number(*known)

        inputs = list(map(source, parameters))
        updated = [number(*self._bases[key]) for key in written]
        read = {id(tensor.untyped_storage()) for _, _, tensor in used.values()}
        recording = Recording(
            hash=graphs.compile_graph(results, [*donated, *consumed]),
            places=[place for _, place, _ in used.values()],
            types=[place.describe(tensor, self._given) for _, place, tensor in used.values()],
            inputs=inputs,
            given_up=[i for i, tensor in enumerate(parameters) if _handle(tensor) in donors],
            leaves=leaves,
            memory_count=len(memories),
            structure=structure,
            had_grads=[
                (place, grad is not None)
                for place, tensor, grad in self._grads
                if tensor.grad is not grad or id(tensor.untyped_storage()) in read
            ],
            grads=[(place, grad is not None) for place, grad in replaced],
            updated=updated,
            strides=strides,
            draws=self._random.count,
            has_report=report is not None,
            tables=self._tables,
        )
        self.undo()
        return recording
