"""Reads Triton's IR from its text, since its Python bindings show no constants or predicates."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_NAME = r"%[\w$.\-]+"
_VALUE = re.compile(rf"{_NAME}(?:#\d+)?")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_START = re.compile(rf'((?:{_NAME}(?::\d+)?(?:, | = ))*)"?([\w.]+)"?')


class Unproved(Exception):
    """Its message goes on from "the kernel", and says what stands in the way of a proof."""


class Block(NamedTuple):
    label: str
    arguments: list[str]
    operations: list["Operation"]


@dataclass
class Operation:
    name: str
    results: list[str]
    # Every value that its line names after the results. For a loop, that includes its own.
    operands: list[str]
    # The rest of its line, with no location, and with its strings emptied.
    text: str
    strings: list[str]
    regions: list[list[Block]] = field(default_factory=list)

    @property
    def width(self) -> int | None:
        """The bits of the last type that it names, if that is an integer or a tile of them."""
        found = re.search(r"[ x]i(\d+)>?(?: \{)?$", self.text)
        return int(found[1]) if found else None

    def attribute(self, name: str) -> int:
        found = re.search(rf"\b{name} = (-?\d+)", self.text)
        if found is None:
            raise Unproved(f"has {self.name} in an unknown form")
        return int(found[1])


def entry_function(text: str) -> Operation:
    """Its operands are its parameters."""
    functions: list[Operation] = []
    # The operations whose regions are being read, from the outermost.
    around: list[Operation] = []
    for whole_line in text.splitlines():
        line = whole_line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        if line.startswith("}"):
            if _code(line).endswith("{"):
                around[-1].regions.append([Block("", [], [])])
            else:
                around.pop()
        elif line.startswith("^"):
            blocks = around[-1].regions[-1]
            if not blocks[-1].operations:
                blocks.pop()  # The first block has a label only if it has arguments.
            label = re.split(r"[(:]", line)[0]
            blocks.append(Block(label, _VALUE.findall(_STRING.sub("", line)), []))
        else:
            operation = _operation(line)
            if around:
                around[-1].regions[-1][-1].operations.append(operation)
            if operation.text.endswith("{"):
                operation.regions.append([Block("", [], [])])
                around.append(operation)
            if operation.name == "tt.func" and operation.text.startswith(" public"):
                functions.append(operation)
    if len(functions) != 1 or around:
        raise Unproved("has IR in an unknown form")
    return functions[0]


def _code(text: str) -> str:
    text = _STRING.sub('""', text)
    return text if text.endswith("{") else text.partition(" loc(")[0]


def _operation(line: str) -> Operation:
    start = _START.match(line)
    if start is None:
        raise Unproved("has IR in an unknown form")
    results: list[str] = []
    for name, count in re.findall(rf"({_NAME})(?::(\d+))?", start[1]):
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    rest = line[start.end() :]
    text = _code(rest)
    return Operation(start[2], results, _VALUE.findall(text), text, _STRING.findall(rest))
