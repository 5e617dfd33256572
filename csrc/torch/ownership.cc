#include "csrc/torch/ownership.h"

#include <c10/util/flat_hash_map.h>

#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// For each node or buffer, its references that are not known to end with the graph.
class Holders {
 public:
  explicit Holders(size_t expected) : left_(2 * expected) {}

  template <typename Target>
  void Discount(const std::shared_ptr<Target>& reference) {
    // Most nodes have only this one, and need no entry.
    if (long count = reference.use_count(); count > 1)
      --left_.emplace(reference.get(), count).first->second;
  }
  void Add(const void* target) { ++left_[target]; }
  long Count(const void* target) const {
    auto found = left_.find(target);
    return found == left_.end() ? 0 : found->second;
  }

 private:
  ska::flat_hash_map<const void*, long> left_;
};

// Whether the only way to its buffer is through the `holders` references to `value`.
bool HasNoOtherWay(const Tensor& value, size_t holders) {
  const torch::lazy::LazyTensor* tensor = LazyTensorOf(value);
  // torch_xla's tensor has one reference to its state, and its base class another.
  if (!tensor || value.use_count() > holders || tensor->data().use_count() > 2) return false;
  const LazyState& state = *tensor->data();
  if (state.ir_value.node.use_count() > 1) return false;
  // One more for the reference that `BufferOf` gives.
  long references = BufferOf(state).use_count();
  return references == 1 + bool(state.handle) + bool(state.ir_value);
}

}  // namespace

std::vector<int64_t> StillReadable(const Executor::PostOrderData& graph,
                                   const std::vector<torch::lazy::Value>& results,
                                   const std::vector<const Version*>& versions) {
  Holders holders(graph.post_order.size());
  for (const auto& parameter : graph.parameters_data) holders.Discount(parameter);
  std::vector<const Node*> roots;
  for (const torch::lazy::Value& result : results) {
    holders.Discount(result.node);
    roots.push_back(result.node.get());
  }
  for (const Version* version : versions) {
    holders.Discount(version->node.node);
    holders.Discount(version->buffer);
    const Node* node = version->node.node.get();
    if (node && !graph.emission_map.count(node)) roots.push_back(node);
  }
  // A value that was overwritten unread is not in the graph, but may refer to it.
  std::vector<const Node*> nodes = roots.size() == results.size()
                                       ? graph.post_order
                                       : torch::lazy::Util::ComputePostOrder(roots);
  for (const Node* node : nodes) {
    for (const auto& operand : node->operands_) holders.Discount(operand);
  }

  // Whatever holds a node can compute it again, and so reads all that it is made from.
  ska::flat_hash_map<const void*, long> unheld_nodes(2 * graph.parameters_data.size());
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (holders.Count(*node) > 0) {
      for (const auto& operand : (*node)->operands_) holders.Add(operand.get());
    } else if (auto buffer = BufferOf(*node)) {
      ++unheld_nodes[buffer.get()];
    }
  }
  std::vector<int64_t> readable;
  for (size_t i = 0; i < graph.parameters_data.size(); ++i) {
    const void* buffer = graph.parameters_data[i].get();
    if (holders.Count(buffer) > unheld_nodes[buffer]) readable.push_back(i);
  }
  return readable;
}

std::vector<int64_t> StillReadable(const std::vector<Tensor>& inputs,
                                   const std::vector<int64_t>& given_up) {
  // By storage and value.
  std::map<std::pair<const void*, const void*>, size_t> alias_counts;
  auto key_of = [](const Wrapper& wrapper) {
    return std::pair<const void*, const void*>(&StorageOf(wrapper),
                                               wrapper.value_.unsafeGetTensorImpl());
  };
  for (const Tensor& alias : given_up.empty() ? std::vector<Tensor>() : AllAliases())
    ++alias_counts[key_of(*static_cast<Wrapper*>(alias.unsafeGetTensorImpl()))];

  std::vector<bool> is_free(inputs.size());
  for (int64_t position : given_up) {
    const Wrapper* wrapper = Followed(inputs.at(position));
    if (!wrapper) continue;
    size_t holders = std::max<size_t>(alias_counts[key_of(*wrapper)], 1) +
                     StorageOf(*wrapper).base_.is_same(wrapper->value_);
    is_free[position] = HasNoOtherWay(wrapper->value_, holders);
  }
  std::vector<int64_t> readable;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_free[i]) readable.push_back(i);
  }
  return readable;
}

}  // namespace torch_xla_triton::tensors
