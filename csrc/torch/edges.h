// The padded values at which a padded graph meets tensors of their true sizes.
// See `mark_edges` in runtime/cuts.py. All of these need the lock of exclusive.h.
#pragma once

#include <set>

#include "csrc/torch/timeline.h"

namespace torch_xla_triton::tensors {

// `value` is a bare value.
void MarkEdge(const Tensor& value);
// Whether a marked value may still be alive.
bool HasEdges();

// The marked values, as they are now.
class Edges {
 public:
  Edges();

  bool Has(const torch::lazy::Output& value) const;
  // Whether a node in the range takes or gives one.
  bool AreIn(const Timeline& timeline, Timeline::Range range) const;
  bool AreAt(const Node& node) const;

 private:
  // A node and its output, or a buffer and zero.
  std::set<std::pair<const void*, size_t>> sources_;
};

}  // namespace torch_xla_triton::tensors
