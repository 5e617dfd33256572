"""Remembers launches, to reuse their plans and to notice scalars that change between them."""

import threading
import warnings
from collections import OrderedDict

from torch_xla_triton.kernel.compiled import Binary, Kernel
from torch_xla_triton.launch import explain, plan

Path = tuple[int, ...]

_MAX_SITES = 16384
_sites: OrderedDict[tuple[str, plan.Shape], "Site"] = OrderedDict()
_lock = threading.RLock()


def aligned_variant(
    kernel: Kernel, shape: plan.Shape, also: frozenset[Path] = frozenset()
) -> Kernel:
    """`kernel`, without the alignment that Triton assumed from XLA's made-up `data_ptr()`."""
    misaligned = (
        leaf.path
        for leaf, address in zip(kernel.memory, shape.layout.addresses, strict=True)
        if leaf.is_hinted and address and address.byte_offset % 16
    )
    return kernel.without_hints(also.union(misaligned))


def constant_plan(kernel: Kernel, shape: plan.Shape, scalars: tuple[int, ...]) -> plan.Plan:
    """A plan that leaves no trace here, and has every scalar built in."""
    return plan.build(aligned_variant(kernel, shape).binary(frozenset()), shape, scalars)


class Site:
    """All launches that differ in nothing but the values of their scalars."""

    def __init__(self, shape: plan.Shape, scalars: tuple[int, ...]) -> None:
        self._shape = shape
        self._first_scalars = scalars
        # Emptied whenever one more scalar turns out to change.
        self.plans: dict[Kernel, plan.Plan] = {}
        # Scalars that have changed, and so come from memory.
        self._varying: frozenset[Path] = frozenset()
        # Scalars that have not always been multiples of 16. One kernel serves all their values, or
        # each such scalar would double the number of graphs.
        self._uneven: frozenset[Path] = frozenset()

    def plan_for(self, kernel: Kernel, scalars: tuple[int, ...]) -> plan.Plan:
        with _lock:
            self._observe(kernel, scalars)
            if kernel not in self.plans:
                try:
                    binary = self._binary(kernel)
                except NotImplementedError as error:
                    warnings.warn(
                        kernel.describe(
                            f"recompiles the graph for each new scalar, since {error}."
                        ),
                        stacklevel=1,
                    )
                    return constant_plan(kernel, self._shape, scalars)
                self.plans[kernel] = plan.build(binary, self._shape, scalars)
                explain.new_variant(binary, self._shape, scalars)
            return self.plans[kernel]

    def _observe(self, kernel: Kernel, scalars: tuple[int, ...]) -> None:
        values = zip(kernel.scalars, scalars, self._first_scalars, strict=True)
        varying = self._varying.union(leaf.path for leaf, now, first in values if now != first)
        uneven = self._uneven.union(leaf.path for leaf in kernel.scalars if not leaf.is_hinted)
        if (varying, uneven) != (self._varying, self._uneven):
            self._varying, self._uneven = varying, uneven
            self.plans.clear()

    def _binary(self, kernel: Kernel) -> Binary:
        hinted = frozenset(leaf.path for leaf in kernel.scalars if leaf.is_hinted)
        variant = aligned_variant(kernel, self._shape, hinted & self._uneven & self._varying)
        return variant.binary(self._varying)


def site_of(kernel: Kernel, shape: plan.Shape, scalars: tuple[int, ...]) -> Site:
    key = kernel.family, shape
    with _lock:
        site = _sites.get(key)
        if site is None:
            site = _sites[key] = Site(shape, scalars)
            if len(_sites) > _MAX_SITES:
                _sites.popitem(last=False)
        return site
