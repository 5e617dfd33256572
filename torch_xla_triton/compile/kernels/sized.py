"""The operator that stands for a launch whose sizes change. See Note [Sized launches]."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_xla_triton.kernel import parameters
from torch_xla_triton.kernel.compiled import Kernel
from torch_xla_triton.kernel.parameters import Address, DescriptorFields
from torch_xla_triton.kernel.signature import Leaf
from torch_xla_triton.launch import device, plan, sites
from torch_xla_triton.launch.buffers import Buffer, Buffers, Placement, Role
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.symbolic import Path
from torch_xla_triton.xla.arrays import Array

Shape = Sequence[Any]

_library = torch.library.Library("torch_xla_triton", "FRAGMENT")
# `inputs` are the buffers that exist already, and `shapes` has the sizes of the others, end to end.
# `packed` holds the scalars of compile/kernels/changing_scalars.py. The results are the buffers
# that are written.
_library.define(
    "launch(Tensor[] inputs, Tensor? packed, SymInt[] grid, SymInt[] shapes, SymInt[] offsets,"
    " Scalar[] scalars, str form) -> Tensor[]"
)
operator = torch.ops.torch_xla_triton.launch.default


class Form(NamedTuple):
    """What is the same for all sizes."""

    # Of the kernel's plain binary.
    digest: str
    # The role, dtype and rank of each.
    buffers: tuple[tuple[Role, torch.dtype, int], ...]
    # For each pointer, its buffer, or None.
    pointers: tuple[int | None, ...]
    descriptors: tuple[DescriptorFields, ...]
    # The bits of each scalar. Those at the positions `sized` and `packed` come from elsewhere.
    bits: tuple[int, ...]
    sized: tuple[int, ...]
    packed: tuple[int, ...]

    @property
    def kernel(self) -> Kernel:
        return device.loaded[self.digest].kernel

    def to_json(self) -> str:
        return json.dumps(self, default=lambda dtype: str(dtype).removeprefix("torch."))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> "Form":
        digest, buffers, pointers, descriptors, *rest = json.loads(text)
        return Form(
            digest,
            tuple((Role(role), getattr(torch, dtype), rank) for role, dtype, rank in buffers),
            tuple(pointers),
            tuple(DescriptorFields(tuple(a), tuple(b), *flags) for a, b, *flags in descriptors),
            *map(tuple, rest),
        )

    def arrays(self, inputs: Sequence[Any], shapes: Shape) -> list[Array]:
        """One for each buffer."""
        given, sizes = iter(inputs), iter(shapes)
        return [
            Array(
                tuple(itertools.islice(sizes, rank) if role is Role.NEW else next(given).shape),
                dtype,
            )
            for role, dtype, rank in self.buffers
        ]

    def written(self, items: Sequence[Any]) -> list[Any]:
        """Of one item for each buffer, those of the operator's results."""
        pairs = zip(items, self.buffers, strict=True)
        return [item for item, (role, *_) in pairs if role is not Role.READ]


def trace(
    launch: Launch,
    buffers: Buffers,
    numbers: dict[Path, Any],
    packed_positions: Sequence[int],
    packed: torch.Tensor | None,
) -> None:
    """`numbers` has the symbolic value of some of the kernel's scalars, by their paths."""
    kernel, (described, addresses) = launch.kernel, buffers.placement
    binary = kernel.binary(frozenset())
    device.load(binary)
    sized = [i for i, leaf in enumerate(kernel.scalars) if leaf.path in numbers]
    form = Form(
        binary.digest,
        tuple((role, array.dtype, len(array.shape)) for array, role in described),
        tuple(address and address.buffer for address in addresses),
        launch.descriptors,
        tuple(0 if i in sized else bits for i, bits in enumerate(launch.scalars)),
        tuple(sized),
        tuple(packed_positions),
    )
    inputs = [t for t, b in zip(buffers.tensors, described, strict=True) if b.role is not Role.NEW]
    results = operator(
        # With no input, the first new buffer is the call's anchor: see `CustomCall`.
        inputs or buffers.tensors[:1],
        packed,
        launch.grid,
        [size for array, role in described if role is Role.NEW for size in array.shape],
        [address.byte_offset if address else 0 for address in addresses],
        [numbers[kernel.scalars[i].path] for i in sized],
        form.to_json(),
    )
    buffers.write_back(form.written(range(len(described))), results)


@functools.lru_cache(maxsize=1024)
def build(
    form: Form,
    arrays: tuple[Array, ...],
    grid: device.Grid,
    offsets: tuple[int, ...],
    bits: tuple[int, ...],
    uneven: frozenset[Leaf],
    indirect: frozenset[Path],
) -> plan.Plan:
    """`uneven` are the arguments that may not be multiples of 16. See `Kernel.binary`."""
    buffers = (Buffer(array, role) for array, (role, *_) in zip(arrays, form.buffers, strict=True))
    addresses = (
        None if buffer is None else Address(buffer, offset)
        for buffer, offset in zip(form.pointers, offsets, strict=True)
    )
    outline = plan.Outline(grid, Placement(tuple(buffers), tuple(addresses)), form.descriptors)
    unhinted = frozenset(leaf.path for leaf in uneven if leaf.is_hinted)
    binary = sites.aligned_variant(form.kernel, outline, unhinted).binary(indirect)
    return plan.build(binary, outline, bits)


def call(
    built: plan.Plan, inputs: Sequence[torch.Tensor], numbers: torch.Tensor | None
) -> list[torch.Tensor]:
    operands = [*inputs[: len(built.inputs)], *([] if numbers is None else [numbers])]
    return built.call(operands or inputs)[: len(built.outputs)]


def _at_exact_sizes(
    inputs: list[torch.Tensor],
    packed: torch.Tensor | None,
    grid: list[int],
    shapes: list[int],
    offsets: list[int],
    scalars: list[int | float],
    text: str,
) -> list[torch.Tensor]:
    form = Form.from_json(text)
    bits, leaves = list(form.bits), form.kernel.scalars
    for position, value in zip(form.sized, scalars, strict=True):
        bits[position] = parameters.scalar_bits(leaves[position].type, value)
    built = build(
        *(form, tuple(form.arrays(inputs, shapes)), tuple(grid), tuple(offsets), tuple(bits)),
        uneven=frozenset(leaves[position] for position in form.sized if bits[position] % 16),
        indirect=frozenset(leaves[position].path for position in form.packed),
    )
    return call(built, inputs, packed)


def _empty_results(inputs: list[torch.Tensor], *args: Any) -> list[torch.Tensor]:
    _, _, shapes, _, _, text = args
    form = Form.from_json(text)
    arrays = form.written(form.arrays(inputs, shapes))
    return [inputs[0].new_empty(array.shape, dtype=array.dtype) for array in arrays]


_library.impl("launch", _at_exact_sizes, "XLA")
_library.impl("launch", _empty_results, "Meta")
