"""Replaces runs of small launches with batches.

XLA spends more host time on each custom call than the GPU spends on a small kernel.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch_xla_triton.passes.batch import Batch, Member
from torch_xla_triton.xla import counters, proto
from torch_xla_triton.xla.custom_call import CustomCall

KERNEL_CALL = "triton_kernel_call"

# A batch splits XLA's command buffer in two, which costs more than a shorter run would save.
MIN_LAUNCHES = 16
# A kernel with more data than this runs long enough to hide XLA's host time for the next one.
_MAX_LAUNCH_BYTES = 4 << 20


def batch_small_launches(module: Any) -> None:
    bodies = [(computation, list(computation.instructions)) for computation in module.computations]
    calls = _small_calls(bodies)
    new_ids = proto.new_ids(module)
    unused: set[int] = set()
    for computation, body in bodies:
        if len(body) >= MIN_LAUNCHES:
            unused |= _rewrite(computation, body, calls, new_ids)
    if unused:
        kept = [computation for computation, _ in bodies if computation.id not in unused]
        del module.computations[:]
        module.computations.extend(kept)


def _small_calls(bodies: list[tuple[Any, list[Any]]]) -> dict[int, CustomCall]:
    """The small kernel calls, by the id of the computation that torch_xla wraps each one in."""
    calls: dict[int, CustomCall] = {}
    seen: dict[tuple[Any, ...], CustomCall | None] = {}
    for computation, (*_, root) in bodies:
        if root.custom_call_target != KERNEL_CALL or root.custom_call_has_side_effect:
            continue
        key = root.backend_config, computation.program_shape.SerializeToString()
        if key not in seen:
            found = CustomCall.from_instruction(root)
            size = sum(array.byte_count for array in (*found.operands, *found.results))
            seen[key] = found if size <= _MAX_LAUNCH_BYTES else None
        if call := seen[key]:
            calls[computation.id] = call
    return calls


def _rewrite(
    computation: Any, body: list[Any], calls: dict[int, CustomCall], new_ids: Iterator[int]
) -> set[int]:
    """Returns the ids of the computations that it no longer calls."""
    uses = Counter(value for instruction in body for value in instruction.operand_ids)
    uses[computation.root_id] += 1
    launches = _launches(body, calls, uses)
    owners = {value: owner for owner, launch in launches.items() for value in launch.results}

    replacements: dict[int, list[Any]] = {}
    for batch in _batches(body, launches, owners, uses):
        if len(batch.launches) >= MIN_LAUNCHES:
            counters.add("TritonBatches")
            members = [owners[launch.results[0]] for launch in batch.launches]
            replacements |= {member: [] for member in members}
            replacements[members[-1]] = batch.instructions(next(new_ids))
    if not replacements:
        return set()

    rewritten, unused = [], set()
    for instruction in body:
        if instruction.id in replacements:
            rewritten += replacements[instruction.id]
            unused.update(instruction.called_computation_ids)
        elif owners.get(instruction.id) not in replacements:
            rewritten.append(instruction)
    proto.replace_instructions(computation, rewritten)
    return unused


def _launches(
    body: list[Any], calls: dict[int, CustomCall], uses: Counter[int]
) -> dict[int, Member]:
    """The launches that a batch can hold, by the id of their `call` instruction."""
    elements: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for instruction in body:
        if instruction.opcode == "get-tuple-element":
            elements[instruction.operand_ids[0]][instruction.tuple_index] = instruction.id

    launches = {}
    for instruction in body:
        call = instruction.opcode == "call" and calls.get(instruction.called_computation_ids[0])
        if not call:
            continue
        operands = tuple(instruction.operand_ids[: len(call.operands)])
        results: tuple[int, ...] = (instruction.id,)
        if len(call.results) > 1:
            results = tuple(value for _, value in sorted(elements[instruction.id].items()))
            if not len(results) == len(call.results) == uses[instruction.id]:
                continue
        # A launch that updates a value, and also reads it through another operand, needs XLA to
        # copy that value first. It stays out of batches.
        if all(operands.count(operands[operand]) == 1 for operand, _ in call.aliases):
            launches[instruction.id] = Member(call, operands, results)
    return launches


def _batches(
    body: list[Any], launches: dict[int, Member], owners: dict[int, int], uses: Counter[int]
) -> Iterator[Batch]:
    """A batch ends where anything else needs one of its results, so it never depends on itself."""
    batch = Batch(uses)
    for instruction in body:
        if launch := launches.get(instruction.id):
            if not batch.accepts(launch):
                yield batch
                batch = Batch(uses)
            batch.add(launch)
        elif instruction.id not in owners and any(map(batch.produces, instruction.operand_ids)):
            yield batch
            batch = Batch(uses)
    yield batch
