"""Remembers launches, to reuse their plans and to notice scalars that change between them.

Note [Launch sites]

A site is all the launches of one kernel that have the same `Outline`, and so differ only in their
scalars and their tensors' contents. It is not a place in the source: two lines can share a site.

A scalar starts as a constant of the custom call, which costs nothing at run time. But the constant
is part of the graph's hash, so a seed or a learning rate would compile a new graph at every step.
Once a site has seen two values of a scalar, it passes that scalar in device memory from then on,
to a copy of the kernel that loads it from there (see kernel/ptx.py). A loop therefore compiles two
or three graphs, and then no more.

A pointer's offset is such a constant too, until it moves (see Note [Positions]). It then comes from
device memory as well, and all its values share a site.
"""

import contextlib
import contextvars
import warnings
from collections import OrderedDict
from collections.abc import Iterator

from torch_xla_triton.kernel.compiled import Binary, Kernel
from torch_xla_triton.launch import explain, plan
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.tensors import positions
from torch_xla_triton.xla.locking import exclusive

Path = tuple[int, ...]

_MAX_SITES = 16384
_sites: OrderedDict[tuple[str, plan.Outline], "Site"] = OrderedDict()
_known_to_change = contextvars.ContextVar[tuple[str, ...]]("known_to_change", default=())


@contextlib.contextmanager
def known_to_change(*names: str) -> Iterator[None]:
    """Scalars of these names come from memory at once, which spares the graphs that find it out."""
    token = _known_to_change.set(names)
    try:
        yield
    finally:
        _known_to_change.reset(token)


def aligned_variant(
    kernel: Kernel, outline: plan.Outline, also: frozenset[Path] = frozenset()
) -> Kernel:
    """`kernel`, compiled without assuming that a misaligned pointer is a multiple of 16.

    Triton assumes that from `data_ptr()`, which a compiler's stand-in for a tensor lacks.
    `also` names further arguments of which it must not be assumed.
    """
    misaligned = (
        leaf.path
        for leaf, address in zip(kernel.memory, outline.placement.addresses, strict=True)
        if leaf.is_hinted and address and address.byte_offset % 16
    )
    return kernel.without_hints(also.union(misaligned))


def constant_plan(
    launch: Launch, outline: plan.Outline, except_for: frozenset[Path] = frozenset()
) -> plan.Plan:
    """A plan that has its scalars built in, and that no site remembers."""
    except_for = except_for.union(launch.kernel.scalars[i].path for i, _ in outline.relocated)
    binary = aligned_variant(launch.kernel, outline).binary(except_for)
    return plan.build(binary, outline, launch.scalars)


class Site:
    """See Note [Launch sites]."""

    def __init__(self, outline: plan.Outline, scalars: tuple[int, ...]) -> None:
        self._outline = outline
        self._first_scalars = scalars
        # Emptied whenever one more scalar turns out to change.
        self.plans: dict[Kernel, plan.Plan] = {}
        # Scalars that have changed and pointers that move, which come from memory.
        self._varying: frozenset[Path] = frozenset()
        # Scalars that have not always been multiples of 16. One kernel serves all their values, or
        # each such scalar would double the number of graphs.
        self._uneven: frozenset[Path] = frozenset()

    def plan_for(self, launch: Launch, outline: plan.Outline) -> plan.Plan:
        """`outline` is the launch's own, with all its offsets."""
        kernel, scalars = launch.kernel, launch.scalars
        with exclusive:
            self._observe(kernel, scalars)
            if kernel not in self.plans:
                try:
                    binary = self._binary(kernel)
                except NotImplementedError as error:
                    warnings.warn(
                        kernel.describe(
                            f"recompiles the graph for each new scalar or offset, since {error}."
                        ),
                        stacklevel=1,
                    )
                    return constant_plan(launch, outline)
                self.plans[kernel] = plan.build(binary, self._outline, scalars)
                explain.new_variant(binary, self._outline, scalars)
            return self.plans[kernel]

    def _observe(self, kernel: Kernel, scalars: tuple[int, ...]) -> None:
        values = zip(kernel.scalars, scalars, self._first_scalars, strict=True)
        varying = self._varying.union(leaf.path for leaf, now, first in values if now != first)
        moving = [kernel.memory[index] for index in self._outline.moving]
        varying = varying.union(leaf.path for leaf in moving)
        leaves = *kernel.scalars, *moving
        uneven = self._uneven.union(leaf.path for leaf in leaves if not leaf.is_hinted)
        if names := _known_to_change.get():
            known = [leaf.path for leaf in kernel.scalars if leaf.name in names]
            varying, uneven = varying.union(known), uneven.union(known)
        if (varying, uneven) != (self._varying, self._uneven):
            self._varying, self._uneven = varying, uneven
            self.plans.clear()

    def _binary(self, kernel: Kernel) -> Binary:
        hinted = frozenset(leaf.path for leaf in kernel.leaves if leaf.is_hinted)
        variant = aligned_variant(kernel, self._outline, hinted & self._uneven & self._varying)
        relocated = (kernel.scalars[index].path for index, _ in self._outline.relocated)
        return variant.binary(self._varying.union(relocated))


def _moving_pointers(launch: Launch, outline: plan.Outline) -> frozenset[int]:
    """A descriptor's address is encoded on the host, so it cannot move."""
    pointers = zip(launch.kernel.memory, launch.tensors, outline.placement.addresses, strict=True)
    return frozenset(
        index
        for index, (leaf, tensor, address) in enumerate(pointers)
        if address is not None
        and tensor is not None
        and not leaf.is_descriptor
        and not (leaf.is_hinted and address.byte_offset % 16)
        and positions.is_moving(tensor)
    )


def site_of(launch: Launch, outline: plan.Outline) -> Site:
    if moving := _moving_pointers(launch, outline):
        outline = outline.without_offsets(moving)
    key = launch.kernel.family, outline
    with exclusive:
        site = _sites.get(key)
        if site is None:
            site = _sites[key] = Site(outline, launch.scalars)
            if len(_sites) > _MAX_SITES:
                _sites.popitem(last=False)
        return site
