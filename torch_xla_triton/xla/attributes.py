"""Writes a custom call's typed attributes as the MLIR dictionary that XLA's FFI reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_PLAIN_BYTES = frozenset(range(0x20, 0x7F)) - set(b'"\\')
_TYPE_PREFIXES = {"i": "i", "u": "ui", "f": "f"}


class Formatted(NamedTuple):
    """A result of `format_attributes`, as a value in another."""

    text: str


def format_attributes(attributes: Mapping[str, Any]) -> str:
    entries = []
    for name, value in attributes.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"an attribute's name must be a non-empty string, not {name!r}")
        entries.append(f"{_quote(name)} = {_format(name, value)}")
    return "{" + ", ".join(entries) + "}"


def _quote(text: str | bytes) -> str:
    data = text.encode() if isinstance(text, str) else text
    return '"' + "".join(chr(b) if b in _PLAIN_BYTES else f"\\{b:02X}" for b in data) + '"'


def _format(name: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, str | bytes):
        return _quote(value)
    if isinstance(value, Formatted):
        return value.text
    if isinstance(value, Mapping):
        return format_attributes(value)

    numbers = np.asarray(value)
    kind, bits = numbers.dtype.kind, 8 * numbers.dtype.itemsize
    if kind not in _TYPE_PREFIXES or numbers.ndim > 1 or (kind == "f" and bits not in (32, 64)):
        raise TypeError(
            f"attribute '{name}' must be a bool, string, bytes, dict, an integer or a 32- or"
            f" 64-bit float, or a flat sequence of such numbers, not {value!r}"
        )
    type_name = f"{_TYPE_PREFIXES[kind]}{bits}"
    # Floats go as their bits, which keeps infinities, NaN and the last digit.
    flat = numbers.reshape(-1)
    items = ", ".join(map(hex, flat.view(f"u{bits // 8}")) if kind == "f" else map(str, flat))
    if numbers.ndim == 0:
        return f"{items} : {type_name}"
    if kind == "u":
        return f"dense<{f'[{items}]' if items else ''}> : tensor<{flat.size}x{type_name}>"
    return f"array<{type_name}: {items}>" if items else f"array<{type_name}>"
