"""A compiled kernel's parameters, read off the kernel: Triton alone decides the specialization."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

POINTER_BYTES = 8
TENSOR_MAP_BYTES = 128
HAS_TF32_DESCRIPTORS = hasattr(TensorDescriptor, "round_f32_to_tf32")


@dataclass(frozen=True, eq=False)
class Leaf:
    """An argument, or an item of a tuple argument, that is not compiled into the kernel."""

    name: str
    path: tuple[int, ...]
    type: str
    # Whether the kernel was compiled on the promise that this is a multiple of 16.
    is_hinted: bool
    # For a descriptor, how TMA is to treat it. None before Hopper, where it is a plain pointer.
    tma: dict[str, Any] | None = None

    @property
    def is_descriptor(self) -> bool:
        return self.type.startswith("tensordesc")

    @property
    def is_memory(self) -> bool:
        return self.type.startswith("*") or self.is_descriptor

    @property
    def rank(self) -> int:
        """Of a descriptor, whose type is like `tensordesc<fp16[64, 64]>`."""
        return self.type[: self.type.index("]")].count(",") + 1

    @property
    def sizes(self) -> list[int]:
        """The sizes of the binary's parameters that this becomes."""
        if self.is_descriptor:
            flags = [1] * (1 + HAS_TF32_DESCRIPTORS)
            start = (
                [TENSOR_MAP_BYTES] if self.tma else [POINTER_BYTES, *[8] * 2 * self.rank, *flags]
            )
            return [*start, *[4] * self.rank, *[8] * self.rank]
        if self.is_memory:
            return [POINTER_BYTES]
        return [max(1, int(self.type.lstrip("iufpb")) // 8)]

    def pick(self, values: Sequence[Any]) -> Any:
        value: Any = values
        for index in self.path:
            value = value[index]
        return value


def read_leaves(compiled: Any) -> list[Leaf]:
    hints = getattr(compiled.src, "attrs", {})
    tma_entries = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())

    def walk(name: str, path: tuple[int, ...], declared: Any) -> Iterator[Leaf]:
        if isinstance(declared, tuple):
            for index, item in enumerate(declared):
                yield from walk(f"{name}[{index}]", (*path, index), item)
        elif declared != "constexpr":
            tma = next(tma_entries, None) if declared.startswith("tensordesc") else None
            yield Leaf(name, path, declared, bool(hints.get(path)), tma)

    return [
        leaf
        for index, (name, declared) in enumerate(compiled.src.signature.items())
        for leaf in walk(str(name), (index,), declared)
    ]
