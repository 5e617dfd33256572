"""Reads a kernel's parameter list from its PTX, and makes it load scalars, offsets or its grid."""

import re
from collections.abc import Iterable

_DECLARATION = re.compile(r"\.param\b[^,)]*?\.[busf](\d+)\b[^,)]*?([\w$]+)(?:\[(\d+)\])?\s*(?=,|$)")
_GRID = "true_grid$address"
_PART = "part_of_grid$address"
_AXES = "xyz"


def _entry(ptx: str) -> re.Match[str]:
    """Its group is the list of parameters."""
    entry = re.search(r"\.entry\s+[\w$]+\s*\(([^)]*)\)", ptx)
    assert entry is not None, "a kernel's PTX has an entry point"
    return entry


def _declarations(ptx: str) -> list[re.Match[str]]:
    return list(_DECLARATION.finditer(ptx, *_entry(ptx).span(1)))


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
        ptx = _replace_loads(
            ptx,
            name,
            rf"((?:\.\w+)+\s+[^;\[]+)\[{re.escape(name)}(\+\d+)?\];",
            rf"{{ .reg .b64 %scalar_address; ld.param.b64 %scalar_address, [{name}];"
            r" ld.global.nc\1[%scalar_address\2]; }",
        )
    return ptx


def add_offsets_from_memory(ptx: str, pointers: Iterable[int]) -> str:
    """The same kernel, with one more parameter for each of `pointers`, after all the others.

    It is the address of a number of bytes, as a 64-bit word, by which that pointer is moved on.
    """
    declarations = _declarations(ptx)
    for name in (declarations[index][2] for index in pointers):
        ptx = _replace_loads(
            ptx,
            name,
            rf"\.[bus]64\s+([%\w$]+)\s*,\s*\[{re.escape(name)}\];",
            rf"{{ .reg .b64 %moved_by; ld.param.b64 %moved_by, [{name}$offset];"
            rf" ld.global.nc.b64 %moved_by, [%moved_by]; ld.param.b64 \1, [{name}];"
            r" add.s64 \1, \1, %moved_by; }",
        )
        end = _entry(ptx).end(1)
        ptx = f"{ptx[:end].rstrip()},\n\t.param .u64 {name}$offset\n{ptx[end:]}"
    return ptx


def _replace_loads(ptx: str, name: str, operands: str, replacement: str) -> str:
    """`operands` matches what follows `ld.param`. The parameter must have no other use."""
    uses = len(re.findall(rf"(?<![\w$]){re.escape(name)}(?![\w$])", ptx)) - 1
    ptx, loads = re.subn(rf"ld\.param(?:::entry)?{operands}", replacement, ptx)
    if loads != uses:
        raise NotImplementedError(f"its PTX uses {name} in a way that cannot be rewritten")
    return ptx


def load_grid_from_memory(ptx: str) -> str:
    """The same kernel, with one more parameter: the address of its grid, as three 64-bit words.

    It may then be launched with a larger grid. The programs that are outside its own end at once.
    """
    code = re.sub(r"//.*", "", ptx)
    if "%nctaid" in code and re.search(r"^\s*(?:\.visible\s+|\.weak\s+)?\.func\b", code, re.M):
        raise NotImplementedError("a function that is not inlined may read the size of its grid")
    if re.search(r"%nclusterid|clusterlaunchcontrol", code):
        raise NotImplementedError("its PTX depends on the clusters of its grid")

    ptx, reads = re.subn(
        r"mov\.[bus]32\s+([%\w$]+)\s*,\s*%nctaid\.([xyz])\s*;",
        lambda read: f"mov.u32 {read[1]}, %true_grid_{read[2]};",
        ptx,
    )
    if reads != code.count("%nctaid"):
        raise NotImplementedError("its PTX uses the size of its grid in an unknown way")

    start = [
        ".reg .b32 %true_grid_x, %true_grid_y, %true_grid_z, %true_grid_program;",
        ".reg .b64 %true_grid_address;",
        ".reg .pred %true_grid_outside;",
        f"ld.param.b64 %true_grid_address, [{_GRID}];",
    ]
    for word, axis in enumerate(_AXES):
        start.append(f"ld.global.nc.b32 %true_grid_{axis}, [%true_grid_address+{8 * word}];")
    for axis in _AXES:
        start += [
            f"mov.u32 %true_grid_program, %ctaid.{axis};",
            f"setp.ge.u32 %true_grid_outside, %true_grid_program, %true_grid_{axis};",
            "@%true_grid_outside ret;",
        ]
    end = _entry(ptx).end(1)
    body = ptx.index("{", end) + 1
    lines = "".join(f"\n\t{line}" for line in start)
    return f"{ptx[:end].rstrip()},\n\t.param .u64 {_GRID}\n{ptx[end:body]}{lines}{ptx[body:]}"


def run_part_of_grid(ptx: str) -> str:
    """The same kernel, with one more parameter: the address of six 64-bit words.

    They are the ids of its first program, and the sizes of the whole grid. Launched with a part of
    that grid, each program sees the id and the grid that it would have in the whole.
    """
    code = re.sub(r"//.*", "", ptx)
    if re.search(r"%n?cluster|clusterlaunchcontrol", code):
        raise NotImplementedError("its PTX depends on the clusters of its grid")
    functions = re.findall(r"\.func\b[^{;]*\{.*?^\}", code, re.S | re.M)
    if any("ctaid" in function for function in functions):
        raise NotImplementedError("a function that is not inlined reads its grid")

    def replacement(read: re.Match[str]) -> str:
        register, is_size, axis = read.groups()
        word = _AXES.index(axis) + (3 if is_size else 0)
        own = "" if is_size else f" mov.u32 %part_own, %ctaid.{axis};"
        total = (
            f"mov.u32 {register}, %part_word;"
            if is_size
            else f"add.u32 {register}, %part_word, %part_own;"
        )
        return (
            "{ .reg .b64 %part_address; .reg .b32 %part_word, %part_own;"
            f" ld.param.b64 %part_address, [{_PART}];"
            f" ld.global.nc.b32 %part_word, [%part_address+{8 * word}];{own} {total} }}"
        )

    # A move under a predicate does not start its line, so it is left over, and refused.
    pattern = r"^[ \t]*mov\.[bus]32\s+([%\w$]+)\s*,\s*%(n?)ctaid\.([xyz])\s*;"
    ptx, reads = re.subn(pattern, replacement, ptx, flags=re.M)
    if reads != len(re.findall(r"%n?ctaid", code)):
        raise NotImplementedError("its PTX uses its grid in an unknown way")
    end = _entry(ptx).end(1)
    return f"{ptx[:end].rstrip()},\n\t.param .u64 {_PART}\n{ptx[end:]}"
