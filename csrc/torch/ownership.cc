#include "csrc/torch/ownership.h"

#include <c10/util/flat_hash_map.h>

#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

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

std::vector<int64_t> StillReadable(PostOrder order,
                                   const std::vector<torch::lazy::BackendDataPtr>& parameters,
                                   const EndingHolders& ending) {
  // For each parameter, its references that are not known to end with the graph.
  ska::flat_hash_map<const void*, long> readers(2 * parameters.size());
  for (const auto& parameter : parameters) readers[parameter.get()] = parameter.use_count() - 1;
  auto discount = [&](const torch::lazy::BackendDataPtr& buffer) {
    if (auto found = readers.find(buffer.get()); found != readers.end()) --found->second;
  };
  for (const torch::lazy::NodePtr* operand : ending.operands) order.Add(*operand);
  for (const Version* version : ending.versions) {
    discount(version->buffer);
    // A value that was overwritten unread is not in the graph, but may refer to it.
    if (version->node) order.Add(version->node.node);
  }

  // Whatever holds a node can compute it again, and so reads all that it is made from.
  for (PostOrder::Position node = order.nodes.size(); node--;) {
    if (order.other_holders[node] > 0) {
      for (PostOrder::Position operand : order.OperandsOf(node)) ++order.other_holders[operand];
    } else if (order.OperandsOf(node).empty()) {
      discount(BufferOf(order.nodes[node]));
    }
  }
  std::vector<int64_t> readable;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (readers[parameters[i].get()] > 0) readable.push_back(i);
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
  for (const Tensor& alias : given_up.empty() ? std::vector<Tensor>() : AllAliases()) {
    const auto& wrapper = *static_cast<Wrapper*>(alias.unsafeGetTensorImpl());
    // A wrapper stays listed after its aliases have gone.
    if (wrapper.storage_.use_count() > 1) ++alias_counts[key_of(wrapper)];
  }

  std::vector<bool> is_free(inputs.size());
  for (int64_t position : given_up) {
    const Wrapper* wrapper = Followed(inputs.at(position));
    if (!wrapper) continue;
    auto aliases = alias_counts.find(key_of(*wrapper));
    size_t holders = (aliases == alias_counts.end() ? 1 : aliases->second) +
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
