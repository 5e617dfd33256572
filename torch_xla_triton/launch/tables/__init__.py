"""Launches of kernels that make pointers from the `data_ptr()` of other tensors.

Note [Tables of pointers]

A grouped matmul or a multi-tensor optimizer passes `torch.tensor([t.data_ptr() for t in ts])`, and
its kernel casts what it loads to a pointer. Our addresses are made up (see Note [Addresses]), and a
buffer has a true one only while a custom call runs. So such a launch takes three more steps:

1. The kernel's IR tells which arguments may hold addresses, and whether it writes through them
   (kernel/address_sources.py).
2. The host reads those arguments, and finds the tensor that each address *names* (contents.py).
   These tensors become buffers of the launch, as if they were arguments. So they are ordered,
   donated and copied by the same rules, and a table that is kept follows their later values.
3. The custom call is a batch (csrc/ffi/batch.h). Its first kernels write a copy of each table with
   the true addresses, and the user's kernel is given that copy (relocation.py).

The graph has no made-up address in it, only the number of a buffer and an offset, and those are
data. Tensors that are made anew in each step therefore compile nothing. XLA does not capture a
batch into its CUDA graphs, and the batch updates its own whenever a buffer has moved.
"""

from torch_xla_triton.launch import effects, sites
from torch_xla_triton.launch.request import Launch
from torch_xla_triton.launch.tables.contents import Contents
from torch_xla_triton.launch.tables.relocation import Relocation
from torch_xla_triton.xla import counters
from torch_xla_triton.xla.locking import exclusive


class NeedsValues(NotImplementedError):
    """A compiler's stand-in for a table has no addresses in it."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(
            launch.kernel.describe(
                "takes a table of pointers, so it cannot be traced into a compiled or exported"
                " graph. Launch it outside, or let torch.compile break its graph there."
            )
        )


@exclusive  # No other thread may write a table or a tensor between its read and the launch.
def add_to_graph(launch: Launch) -> bool:
    """False if no argument holds an address after all, so that this is an ordinary launch."""
    if launch.is_traced:
        raise NeedsValues(launch)
    contents = Contents(launch)
    if not contents.tables:
        return False
    relocation = Relocation(launch, contents)
    has_effects = launch.kernel.access.has_effects
    if relocation.buffers.has_written or has_effects:
        plan = sites.site_of(launch, relocation.outline).plan_for(launch, relocation.outline)
        counters.add("TritonLaunches")
        results = relocation.call(plan)(plan.operands(launch, relocation.buffers))
        # The last output is the copy of the tables.
        relocation.buffers.write_back(plan.outputs[:-1], results)
        if has_effects:
            effects.keep_until_computed(results[0])
    return True
