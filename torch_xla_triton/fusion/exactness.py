"""Finds the values that must be computed only once.

XLA's `tanh` may differ from a kernel's in its last place, and XLA fuses products into sums. That is
harmless unless a choice depends on it. But `x == x.max()` must hold somewhere, and a mask `x > 0`
must suit `x.sqrt()`, so all their users have to see the same `x`.
"""

from torch_xla_triton.fusion.graph import SHIFTS, VIEWS, Value

# Each gives the same result wherever it is computed.
_EXACT = VIEWS | SHIFTS | {"abs", "broadcast", "convert", "negate", "select"}
_CHOICES = frozenset(("clamp", "compare", "maximum", "minimum"))
# So does each of these, unless XLA joins it with an operand.
_ROUNDED = {
    "add": ("add", "subtract", "multiply", "divide", "power"),
    "subtract": ("add", "subtract", "multiply", "divide", "power"),
    "multiply": ("multiply", "divide"),
}
_TRANSPARENT = VIEWS | {"broadcast", "negate", "slice"}


def computed_once(values: list[Value]) -> set[Value]:
    """`values` are in order, with each one's operands before it."""
    deciding: set[Value] = set()
    found: set[Value] = set()
    for value in reversed(values):
        is_choice = value.opcode == "compare" or (
            value.opcode == "reduce" and value.step.kind in _CHOICES
        )
        if is_choice or (value in deciding and _is_reproducible(value)):
            deciding.update(o for o in value.operands if o.dtype and o.dtype.is_floating_point)
        elif value in deciding and value.operands:
            found.add(value)
    return found


def _is_reproducible(value: Value) -> bool:
    if value.opcode not in _ROUNDED:
        return value.opcode in _EXACT or value.opcode in _CHOICES
    for each in value.operands:
        while each.opcode in _TRANSPARENT:
            each = each.operands[0]
        if each.opcode in _ROUNDED[value.opcode]:
            return False
    return True
