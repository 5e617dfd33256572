// A pending graph's operators in the order in which they were traced, for finding where to cut it.
#pragma once

#include <set>

#include "csrc/torch/node_facts.h"

namespace torch_xla_triton::tensors {

struct Timeline {
  using Place = int32_t;
  // Leaves have no place.
  static constexpr Place kLeaf = -1;

  struct Entry {
    Node* node;
    // One for each of the node's operands.
    c10::SmallVector<Place, 3> operands;
    Cost cost;
    // Whether it is the value of one of the roots, and whether a write in place made that value.
    bool is_root = false, is_written = false;

    // How much there is to compile. XLA does next to nothing for a launch.
    size_t size() const { return !cost.is_launch + 8 * cost.products; }
  };

  struct Range {
    Place begin, end;
    size_t length() const { return end - begin; }
  };

  // All `roots` are pending.
  explicit Timeline(const States& roots);

  Range whole() const { return {0, Place(entries.size())}; }
  size_t SizeOf(Range range) const;
  // The shapes that the node at `place` takes and gives.
  uint64_t HashOfShapes(Place place) const;
  // The operand, or what it is a view or a cast of.
  torch::lazy::Output SourceOf(Place place, size_t operand, Place* source_place = nullptr) const;

  std::vector<Entry> entries;
  std::vector<Place> root_places;
  std::vector<const Node*> inputs;
  // The inputs that nothing but this graph keeps alive.
  std::vector<const Node*> spent_inputs;
  // The values that storages had between two pending writes, each as a node and its output.
  std::set<std::pair<const Node*, size_t>> earlier_values;
  bool has_products = false, has_collectives = false;
};

}  // namespace torch_xla_triton::tensors
