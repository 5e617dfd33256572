// The fields of torch_xla 2.9's classes, which have no headers. lazy_state.h has that of a state.
#pragma once

#include <unordered_set>

#include "csrc/torch/lazy_state.h"

namespace torch_xla_triton::tensors {

struct XlaShape {
  static constexpr int32_t kTuple = 13;

  const XlaShape& OfOutput(size_t index) const { return type == kTuple ? items[index] : *this; }
  // Nothing unless it is an array of at most six dimensions. More would be kept elsewhere.
  std::optional<at::IntArrayRef> Sizes() const {
    constexpr uint8_t kArray = 3;
    if (alternative != kArray || array.twice_rank % 2) return std::nullopt;
    return at::IntArrayRef(array.sizes, array.twice_rank / 2);
  }

  int32_t type;
  union {
    const XlaShape* items;
    struct {
      size_t twice_rank;
      int64_t sizes[6];
    } array;
    char bytes[304];
  };
  uint8_t alternative;
};
static_assert(sizeof(XlaShape) == 320);

// The base class of all nodes. Each operator's class adds its attributes.
struct XlaNode : Node {
  std::unordered_set<uint32_t> dynamic_dims;
  XlaShape xla_shape;
  // The second also covers all that the node is made from.
  torch::lazy::hash_t own_hash, graph_hash, sharding_hash;
  std::vector<std::shared_ptr<void>> shardings;
};

struct XlaInputNode : XlaNode {
  torch::lazy::BackendDataPtr buffer;
};

struct XlaBuffer : torch::lazy::BackendData {
  std::string device_name;
  XlaShape xla_shape;
};

struct XlaTensor : torch::lazy::LazyTensor {
  using LazyTensor::LazyTensor;

  // The same as the base class's.
  std::shared_ptr<LazyState> state;
  c10::Storage storage;
  // Only for a result of `as_strided`.
  Tensor base;
};

// A bare value.
struct XlaValue : c10::TensorImpl {
  using TensorImpl::TensorImpl;

  c10::intrusive_ptr<XlaTensor> tensor;
  std::vector<c10::SymInt> sym_sizes;
  // The state's generation when the sizes were last worked out.
  size_t generation = 0;
};

inline XlaNode& WholeNode(const Node& node) {
  return static_cast<XlaNode&>(const_cast<Node&>(node));
}

inline void CheckFieldsOf(const Node& node) {
  TORCH_CHECK(WholeNode(node).graph_hash == node.shapeHash(),
              "torch_xla_triton needs PyPI's build of torch_xla 2.9.0.");
}

inline bool IsInput(const Node& node) {
  static const c10::Symbol input = c10::Symbol::fromQualString("xla::device_data");
  return node.op().op == input;
}

inline int32_t XlaTypeOf(const torch::lazy::Value& value) {
  return WholeNode(*value.node).xla_shape.OfOutput(value.index).type;
}

// Null unless `value` is one of torch_xla's own.
inline XlaValue* WholeValue(const Tensor& value) {
  return LazyTensorOf(value) ? static_cast<XlaValue*>(value.unsafeGetTensorImpl()) : nullptr;
}

inline XlaState& WholeState(const XlaValue& value) { return WholeState(*value.tensor->state); }

// Nothing for a value that is still on the host.
inline std::optional<int32_t> XlaTypeOf(const XlaValue& value) {
  const XlaState& state = WholeState(value);
  if (state.view || (!state.handle && !state.ir_value)) return std::nullopt;
  return state.handle ? static_cast<const XlaBuffer&>(*state.handle).xla_shape.type
                      : XlaTypeOf(state.ir_value);
}

}  // namespace torch_xla_triton::tensors
