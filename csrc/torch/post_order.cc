#include "csrc/torch/post_order.h"

namespace torch_xla_triton::tensors {

std::optional<PostOrder::Position> PostOrder::Find(const torch::lazy::NodePtr& node) {
  if (node.use_count() == 1) return std::nullopt;
  auto found = shared_.find(node.get());
  if (found == shared_.end()) return std::nullopt;
  --other_holders[found->second];
  return found->second;
}

PostOrder::Position PostOrder::Add(const torch::lazy::NodePtr& root) {
  if (auto known = Find(root)) return *known;
  struct Visit {
    const torch::lazy::NodePtr* node;
    size_t operands_left;
  };
  std::vector<Visit> path = {{&root, root->operands_.size()}};
  // The positions of the operands that the nodes on the path have so far, each node's last first.
  std::vector<Position> finished;
  while (!path.empty()) {
    const torch::lazy::NodePtr& node = *path.back().node;
    if (size_t& left = path.back().operands_left) {
      const torch::lazy::NodePtr& operand = node->operands_[--left];
      if (auto known = Find(operand)) {
        finished.push_back(*known);
      } else {
        path.push_back({&operand, operand->operands_.size()});
      }
      continue;
    }
    size_t count = node->operands_.size();
    operands_.insert(operands_.end(), finished.rbegin(), finished.rbegin() + count);
    starts_.push_back(operands_.size());
    finished.resize(finished.size() - count);
    finished.push_back(nodes.size());
    other_holders.push_back(node.use_count() - 1);
    if (other_holders.back()) shared_.emplace(node.get(), nodes.size());
    nodes.push_back(node.get());
    path.pop_back();
  }
  return finished.back();
}

// The `emission_map` stays empty. Lowering consults it only for nodes that are not in the order.
Executor::PostOrderData DescribeGraph(const PostOrder& order,
                                      const std::function<void()>& wait_for_buffers) {
  Executor::PostOrderData graph;
  graph.post_order = order.nodes;
  ska::flat_hash_map<torch::lazy::BackendData::Handle, size_t> numbers;
  for (PostOrder::Position i = 0; i < order.nodes.size(); ++i) {
    auto buffer = order.OperandsOf(i).empty() ? BufferOf(order.nodes[i]) : nullptr;
    if (!buffer) continue;
    if (!buffer->HasValue()) wait_for_buffers();
    auto [entry, is_new] = numbers.emplace(buffer->GetHandle(), numbers.size());
    graph.parameter_sequence.push_back(entry->second);
    if (is_new) graph.parameters_data.push_back(std::move(buffer));
  }
  return graph;
}

}  // namespace torch_xla_triton::tensors
