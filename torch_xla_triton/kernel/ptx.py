"""Reads a kernel's parameter list from its PTX, and rewrites scalar parameters into pointers."""

import re
from collections.abc import Iterable

_DECLARATION = re.compile(r"\.param\b[^,)]*?\.[busf](\d+)\b[^,)]*?([\w$]+)(?:\[(\d+)\])?\s*(?=,|$)")


def _declarations(ptx: str) -> list[re.Match[str]]:
    entry = re.search(r"\.entry\s+[\w$]+\s*\(([^)]*)\)", ptx)
    assert entry is not None, "a kernel's PTX has an entry point"
    return list(_DECLARATION.finditer(ptx, *entry.span(1)))


def parameter_sizes(ptx: str) -> list[int]:
    return [int(match[1]) // 8 * int(match[3] or 1) for match in _declarations(ptx)]


def load_from_memory(ptx: str, parameters: Iterable[int]) -> str:
    """The same kernel, except that each of `parameters` is the address of its value.

    Working on PTX leaves every choice of Triton's compiler as it was.
    """
    declarations = _declarations(ptx)
    for declaration in (declarations[index] for index in parameters):
        name = declaration[2]
        ptx = ptx.replace(declaration[0], f".param .u64 {name}\n", 1)
        mention = rf"(?<![\w$]){re.escape(name)}(?![\w$])"
        uses = len(re.findall(mention, ptx)) - 1
        ptx, loads = re.subn(
            rf"ld\.param(?:::entry)?((?:\.\w+)+\s+[^;\[]+)\[{mention}(\+\d+)?\];",
            rf"{{ .reg .b64 %scalar_address; ld.param.b64 %scalar_address, [{name}];"
            r" ld.global.nc\1[%scalar_address\2]; }",
            ptx,
        )
        if loads != uses:
            raise NotImplementedError(f"its PTX uses {name} in a way that cannot be rewritten")
    return ptx
