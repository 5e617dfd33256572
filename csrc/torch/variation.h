// Sets the few nodes of a graph that change from run to run apart from the many that do not.
// See Note [Cuts] in runtime/cuts.py. It needs the lock of exclusive.h.
#pragma once

#include "csrc/torch/edges.h"

namespace torch_xla_triton::tensors {

// The graphs into which a timeline is cut, in the order in which they run.
struct Parts {
  // For each place. No node is in an earlier part than its operands.
  std::vector<uint32_t> part_of;
  // For each part, whether it is likely to be new again next time.
  std::vector<bool> varies;
};

// An operator such as `nonzero` has found that many elements, so that size is likely to vary.
void NoteCount(int64_t count);
// At the end of a step.
void ForgetCounts();
// Forgets which nodes have been seen to change.
void ForgetVariation();

// Appends the parts of `range`, which starts where `parts` end. The range is remembered, for
// comparing later ones with.
void DivideByVariation(const Timeline& timeline, Timeline::Range range, const Edges& edges,
                       Parts& parts);

}  // namespace torch_xla_triton::tensors
