// Runs a pending graph in parts. After each, the nodes that are left are changed to read its
// results from buffers. See Note [Cuts] in runtime/cuts.py. It needs the lock of exclusive.h.
#pragma once

#include <functional>
#include <map>

#include "csrc/torch/ownership.h"
#include "csrc/torch/variation.h"

namespace torch_xla_triton::tensors {

// Values of torch_xla's that no sync sees, and that can be given any node. They hold the results
// that no tensor of the program has.
class Spares {
 public:
  ~Spares();
  std::shared_ptr<LazyState> Add(torch::lazy::Value node, const torch::lazy::BackendDevice& device);

  std::vector<Tensor> values;
};

class SplitGraph {
 public:
  enum Kind {
    kStable,
    // It may run padded. A state then stays pending, as the first elements of a buffer.
    kVarying,
    // It only takes those elements.
    kTrimming,
  };
  // Gives each of the states a buffer, in their order, or throws.
  using Run = std::function<void(States, EndingHolders, Kind)>;

  // Gives buffers to those that a padded part has left pending.
  static void Trim(States states, const Run& run);

  // `timeline` is that of `roots`.
  SplitGraph(const Timeline& timeline, const States& roots, const Parts& parts);

  // Runs the parts that `parts.varies` lists. Nodes of a later one stay pending.
  void RunParts(const Run& run);

 private:
  struct Result {
    // The references to it from later parts: a node, and the number of its operand.
    std::vector<std::pair<Node*, size_t>> uses;
    States states;
    // The storages that had it as their value, before a write in a later part.
    std::vector<c10::Storage> storages;
    torch::lazy::Value value;
    // Whether a stable part uses it, so that it may not keep any padding.
    bool needs_buffer = false;
  };
  // By place and output, so that equal parts give their results in the same order.
  using Results = std::map<std::pair<Timeline::Place, size_t>, Result>;

  Result& ResultAt(Timeline::Place place, const torch::lazy::Value& value);
  void AddRoots();
  void AddVersions();
  void AddUses();
  void RunPart(Results results, bool varies, const Run& run);

  const Timeline& timeline_;
  const States& roots_;
  const Parts& parts_;
  std::vector<Results> results_;
  // Of the roots that are constants.
  States constants_;
};

}  // namespace torch_xla_triton::tensors
