// What one call has added to the lazy graph, in a form that can add the same for other operands.
// See Note [Repeated operators] in dispatch/repeats.py. All of these need the lock of exclusive.h.
#pragma once

#include "csrc/torch/patterns.h"

namespace torch_xla_triton::tensors {

using Operands = c10::SmallVector<torch::lazy::Value, 4>;
using Results = c10::SmallVector<Tensor, 3>;

// For work that depends on more than a call's arguments and the modes, or that does more than to
// add nodes. The calls that are under way will be traced in full each time.
void NoteUnrepeatable();

// A Python number that torch_xla has taken from its cache of uploads.
struct CachedNumber {
  Tensor value;
  torch::lazy::BackendDataPtr buffer;
};

// Watches this thread's calls for as long as it lives.
class Tracing {
 public:
  Tracing();
  ~Tracing();
  Tracing(const Tracing&) = delete;

  // From then on, it sees the numbers that torch_xla uploads. `path` is torch_xla's extension.
  static void WatchNumbers(const std::string& path);

  Tracing* const outer;
  const uint64_t nodes_before;
  const int64_t began;
  std::vector<CachedNumber> numbers;
  bool is_repeatable = true;
};

class Trace {
 public:
  // Null unless `results` are new, and are made only of `operands`, numbers, and nodes that nothing
  // else holds. Those nodes become the patterns, and `results` get copies in their place.
  static std::shared_ptr<const Trace> Take(const Tracing& tracing, const Operands& operands,
                                           const Results& results);

  // `operands` must have the first ones' shapes, and be equal among themselves where those were.
  Results Repeat(const Operands& operands) const;

 private:
  struct Step {
    NodePattern pattern;
    // Among all values: first the call's operands, and then each output of each step.
    c10::SmallVector<uint32_t, 4> operands;
    // How many nodes the call had made by then. Some of them are not needed for its results.
    uint32_t number;
    // Only for an input.
    Tensor cached_number;
  };
  struct Result {
    // Among the results.
    size_t position;
    uint32_t value;
    ValuePattern pattern;
    bool is_wrapped;
    // Undefined for a row-major one.
    Tensor layout;
    const std::string* unknown_since;
  };
  class Taker;

  std::vector<torch::lazy::Value> AddNodes(const Operands& operands, uint64_t nodes_before) const;

  std::vector<Step> steps_;
  // In the order in which they were made, which decides that of a graph's results.
  std::vector<Result> results_;
  torch::lazy::BackendDevice device_;
  size_t result_count_ = 0, value_count_ = 0;
  uint64_t node_count_ = 0;
};

}  // namespace torch_xla_triton::tensors
