// The padded values at which a padded graph meets tensors of their true sizes.
// See `mark_padded_input` in runtime/cuts.py. All of these need the lock of exclusive.h.
#pragma once

#include <set>

#include "csrc/torch/timeline.h"

namespace torch_xla_triton::tensors {

// `value` is a bare value: an input of the padded graph, or one of its results.
void MarkEdge(const Tensor& value, bool is_result);
// Whether a marked value may still be alive.
bool HasEdges();

// The marked values, as they are now.
class Edges {
 public:
  Edges();

  bool Has(const torch::lazy::Output& value) const;
  // Whether a node in the range takes one, or makes an input.
  bool AreIn(const Timeline& timeline, Timeline::Range range) const;
  // Whether the node makes a padded input, or uses a padded result.
  bool IsOutside(const Node& node) const;

 private:
  // A node and its output, or a buffer and zero.
  using Source = std::pair<const void*, size_t>;
  static Source SourceOf(const torch::lazy::Output& value);

  std::set<Source> inputs_, results_;
};

}  // namespace torch_xla_triton::tensors
