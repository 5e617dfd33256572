"""What the adapter changes in a program before XLA compiles it."""

from torch_xla_triton.passes import batching, chunks, donation, masks, precision, slice_writes
from torch_xla_triton.xla import proto


def rewrite(program: bytes, may_batch: bool) -> bytes | None:
    """`program` is an HloModuleProto. None leaves it as it is."""
    module = proto.Module.FromString(program)
    is_changed = b"dot" in program and precision.make_products_exact(module)
    is_changed |= masks.convert_through_bytes(module)
    # A batch would lose its launches' shardings, and a result may be sharded unlike its donor.
    for computation in module.computations:
        if any(instruction.HasField("sharding") for instruction in computation.instructions):
            return module.SerializeToString() if is_changed else None
    is_changed |= b"select" in program and slice_writes.write_in_place(module)
    is_changed |= donation.pair_donors(module)
    if may_batch and batching.may_apply(program):
        is_changed |= batching.batch_small_launches(module)
    is_changed |= b"dot" in program and chunks.keep_in_order(module)
    return module.SerializeToString() if is_changed else None
