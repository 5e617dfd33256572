"""Puts fused kernels into a program. See Note [Fusion]."""

import contextlib
import functools
import logging
import math
from collections import Counter
from typing import Any

import triton

from torch_xla_triton.fusion import binaries, calls, groups, roles, tiling
from torch_xla_triton.fusion.graph import Graph
from torch_xla_triton.fusion.indices import Unfusable
from torch_xla_triton.fusion.program import Program
from torch_xla_triton.fusion.roles import Role
from torch_xla_triton.fusion.source import Source
from torch_xla_triton.fusion.storing import Storage
from torch_xla_triton.launch import device
from torch_xla_triton.passes import pipeline
from torch_xla_triton.runtime import backend, options

# Each takes about a third of a second to compile, the first time.
_MOST_KERNELS = 48


def fuse_reductions(module: Any) -> None:
    # The host back end would interpret the kernels, which only tests want.
    if not options.flag(options.FUSION, default=backend.current().on_gpu):
        return
    if triton.knobs.runtime.interpret or not _is_worth_reading(module):
        return
    graph = Graph(module)
    chosen = _most_used(plan_calls(graph, device.gpu()))
    if not chosen:
        return
    try:
        binaries.compile_all({call.recipe for call in chosen})
    except OSError as error:
        # A program with no kernel of its own must not need Triton's cache.
        _warn_once(error.strerror)
        return
    program = Program(graph, chosen)
    program.reuse_buffers()
    program.write(module)


pipeline.PASSES.append(pipeline.Pass("fusion", fuse_reductions, needs="reduce"))


@functools.lru_cache(maxsize=16)
def _warn_once(reason: str) -> None:
    logging.getLogger("torch_xla_triton").warning(
        "Norms and large sums run unfused, since Triton cannot compile here: %s. Set"
        " TRITON_CACHE_DIR to a folder that can be written, or %s=off.",
        *(reason, options.FUSION),
    )


def _is_worth_reading(module: Any) -> bool:
    """Whether it has a large reduction, and no size that changes while it runs."""
    for computation in module.computations:
        reduced = {i.operand_ids[0] for i in computation.instructions if i.opcode == "reduce"}
        shapes = [each.shape for each in computation.instructions if each.id in reduced]
        if any(math.prod(shape.dimensions) >= roles.LEAST_ELEMENTS for shape in shapes):
            everything = (each for c in module.computations for each in c.instructions)
            return not any(True in each.shape.is_dynamic_dimension for each in everything)
    return False


def plan_calls(graph: Graph, gpu: Any) -> list[calls.Call]:
    facts = roles.Roles(graph.used(), gpu.capability)
    found = groups.find_groups(facts)
    storage, planned = Storage(found, facts), []
    kernels = [group for group in found if group.space]
    for group, results in storage.results(kernels, graph.ends()).items():
        assert group.space is not None
        holds_rows = any(facts[each].role is Role.OF_ROWS for each in group.members)
        written = {facts[each].role for each in results}
        has_sums = Role.ACROSS_ROWS in written
        tiles = tiling.tile_for(group.space, holds_rows, has_sums, Role.TURNED in written)
        if has_sums:
            tiles = tiling.walking(tiles, group.space, gpu.multiprocessors)
        with contextlib.suppress(Unfusable):
            source = Source(facts, group.space, tiles, storage.inputs[group], results)
            planned.append(calls.Call(source, group.space, tiles, facts))
    return planned


def _most_used(planned: list[calls.Call]) -> list[calls.Call]:
    elements = Counter[binaries.Recipe]()
    for call in planned:
        elements[call.recipe] += call.elements
    kept = dict(elements.most_common(_MOST_KERNELS))
    return [call for call in planned if call.recipe in kept]
