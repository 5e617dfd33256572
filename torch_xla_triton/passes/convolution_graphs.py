"""Finds out whether a program's convolutions can be part of XLA's CUDA graphs.

XLA launches each convolution by itself, which also cuts the CUDA graph around it. It can capture
them instead, but cuDNN may set itself up in a first call, which a capture can forbid. XLA runs a
CUDA graph's work uncaptured for a first time only if that work has a custom call, such as a launch.
So every CUDA graph of the program needs a launch.
"""

from collections import Counter
from typing import Any

from torch_xla_triton.passes import batching, early_results
from torch_xla_triton.xla import proto

# Fewer cost the host little. A first layer would also be captured again for each batch's address.
LEAST_CONVOLUTIONS = 8
# These may end a CUDA graph, at a place that only XLA's schedule knows.
_CUTTING_OPCODES = (
    *("while", "conditional", "sort", "topk", "fft", "cholesky", "triangular-solve", "rng"),
    *("all-", "collective-", "reduce-scatter", "ragged-", "send", "recv", "infeed", "outfeed"),
)
# So may any custom call but a launch and these.
_CAPTURED_TARGETS = ("LayoutConstraint", "__cudnn$")


def can_capture(program: bytes, module: Any) -> bool:
    """`module` is what the passes have made of `program`."""
    if b"convolution" not in program:  # Much faster than walking the instructions.
        return False
    inside: dict[int, Counter[str]] = {}

    def kinds_of(instruction: Any) -> Counter[str]:
        own = Counter([kind] if (kind := _kind(instruction)) else [])
        return sum((inside[each] for each in instruction.called_computation_ids), own)

    for computation in module.computations:  # Callees are listed before their callers.
        notable = (
            each for each in computation.instructions if each.called_computation_ids or _kind(each)
        )
        inside[computation.id] = sum(map(kinds_of, notable), Counter())
    entry = proto.entry_of(module)
    whole = inside[entry.id]
    if whole["cut"] or whole["convolution"] < LEAST_CONVOLUTIONS or not whole["launch"]:
        return False
    if not whole["early"]:
        return True

    def comes_after(later: str, earlier: str) -> bool:
        following: set[int] = set()
        for each in entry.instructions:
            kinds = kinds_of(each)
            if kinds[earlier] or not following.isdisjoint(each.operand_ids):
                following.add(each.id)
                if kinds[later]:
                    return True
        return False

    # The call that sends a loss early makes two CUDA graphs. See Note [Early results].
    return comes_after("early", "launch") and comes_after("launch", "early")


def _kind(instruction: Any) -> str | None:
    opcode = instruction.opcode
    if opcode == "convolution":
        return opcode
    if opcode != "custom-call":
        return "cut" if opcode.startswith(_CUTTING_OPCODES) else None
    target = instruction.custom_call_target
    if target.startswith(_CAPTURED_TARGETS):
        return None
    return {batching.KERNEL_CALL: "launch", early_results.TARGET: "early"}.get(target, "cut")
