// What torch_xla keeps behind a bare value: a pending node, or a buffer.
#pragma once

#include <torch/csrc/lazy/backend/backend_interface.h>
#include <torch/csrc/lazy/core/lazy_graph_executor.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

using Executor = torch::lazy::LazyGraphExecutor;
using LazyState = torch::lazy::LazyTensor::Data;
using States = std::vector<std::shared_ptr<LazyState>>;
using torch::lazy::Node;

// Null unless `value` is one of torch_xla's own.
inline const torch::lazy::LazyTensor* LazyTensorOf(const Tensor& value) {
  // How torch_xla 2.9's class starts. It has no header, and exports no accessor.
  struct XlaImpl : c10::TensorImpl {
    torch::lazy::LazyTensorPtr tensor;
  };
  const c10::TensorImpl& impl = *value.unsafeGetTensorImpl();
  static std::atomic<const std::type_info*> known_type = nullptr;
  if (&typeid(impl) != known_type.load(std::memory_order_relaxed)) {
    if (std::strcmp(typeid(impl).name(), "N9torch_xla13XLATensorImplE")) return nullptr;
    known_type = &typeid(impl);
  }
  return static_cast<const XlaImpl&>(impl).tensor.get();
}

inline std::shared_ptr<LazyState> LazyStateOf(const Tensor& value) {
  const torch::lazy::LazyTensor* tensor = LazyTensorOf(value);
  return tensor ? tensor->data() : nullptr;
}

// All of torch_xla 2.9's state of a value.
struct XlaState : LazyState {
  using LazyState::LazyState;

  std::shared_ptr<void> view;
  std::optional<at::ScalarType> type;
  std::shared_ptr<void> sharding;
  // The id of the value whose buffer this one may reuse.
  int64_t alias_id;
  // Whether a sync would copy the buffer that it shares with another value.
  bool is_cloned;
};

inline XlaState& WholeState(LazyState& state) { return static_cast<XlaState&>(state); }

inline bool IsSpmd(const torch::lazy::BackendDevice& device) {
  return device.type_->toString() == "SPMD:";
}

// Whether torch_xla has been allowed to give values sizes that depend on data.
inline bool SizesMayBeDynamic() {
  static const bool is_allowed = std::getenv("XLA_EXPERIMENTAL");
  return is_allowed;
}

// Each of torch_xla's in-place operators leaves this generation, and the next must see a change.
inline constexpr size_t kGenerationAfterWrite = 2;

// torch_xla works out a value's sizes again whenever its generation has changed, which is also when
// it only trades a node for a buffer or back. This spares that, around code that does no more.
class KeepingSizes {
 public:
  explicit KeepingSizes(const States& states) : states_(states) {
    generations_.reserve(states.size());
    for (const auto& state : states) generations_.push_back(state->generation);
  }
  ~KeepingSizes() {
    if (SizesMayBeDynamic()) return;
    for (size_t i = 0; i < states_.size(); ++i) {
      if (generations_[i] != kGenerationAfterWrite) states_[i]->generation = generations_[i];
    }
  }

 private:
  const States& states_;
  std::vector<size_t> generations_;
};

// Null unless `node` is an input of its graph.
inline torch::lazy::BackendDataPtr BufferOf(const Node* node) {
  if (!node->operands_.empty()) return nullptr;
  return torch::lazy::getBackend()->GetComputationDataFromNode(node);
}

inline torch::lazy::BackendDataPtr BufferOf(const LazyState& state) {
  return state.handle || !state.ir_value ? state.handle : BufferOf(state.ir_value.node.get());
}

// Whether a graph has to run before it can be read.
inline bool IsPending(const LazyState& state) { return state.ir_value && !BufferOf(state); }

}  // namespace torch_xla_triton::tensors
