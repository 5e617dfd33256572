// Puts a graph's nodes in order, for the passes that every sync makes over them.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "csrc/torch/lazy_state.h"

namespace torch_xla_triton::tensors {

// The order is that of PyTorch's `ComputePostOrder`, by which torch_xla numbers a graph's
// parameters. That function costs an allocation and several lookups for each node.
class PostOrder {
 public:
  using Position = uint32_t;

  // Appends the nodes that `root` needs and that are not here yet. `root` must not be a temporary
  // copy, since it is counted as one of the node's references.
  Position Add(const torch::lazy::NodePtr& root);

  // Finds only a node that has a reference beside the one by which it was added.
  std::optional<Position> PositionOf(const Node* node) const {
    auto found = shared_.find(node);
    return found == shared_.end() ? std::nullopt : std::optional(found->second);
  }

  c10::ArrayRef<Position> OperandsOf(Position node) const {
    return {operands_.data() + starts_[node], operands_.data() + starts_[node + 1]};
  }

  std::vector<const Node*> nodes;
  // For each node, how many of its references are neither operands here nor roots.
  std::vector<long> other_holders;

 private:
  // Counts the reference, if the node is here already.
  std::optional<Position> Find(const torch::lazy::NodePtr& node);

  std::vector<Position> operands_, starts_ = {0};
  // Only the nodes that have several references, since no other is reached twice.
  ska::flat_hash_map<const Node*, Position> shared_;
};

// What torch_xla needs to know of the graph: its nodes and its parameters. `wait_for_buffers` is
// called before a parameter is looked at that an earlier graph has yet to give its buffer.
Executor::PostOrderData DescribeGraph(const PostOrder& order,
                                      const std::function<void()>& wait_for_buffers);

}  // namespace torch_xla_triton::tensors
