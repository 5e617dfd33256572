// Makes torch_xla's nodes and values after a pattern, which is much quicker than its constructors.
// See Note [Repeated operators] in dispatch/repeats.py. All of these need the lock of exclusive.h.
#pragma once

#include "csrc/torch/xla_classes.h"

namespace torch_xla_triton::tensors {

// Not while torch_xla has to see each node or value that is made.
void AllowPatterns(bool is_allowed);
bool MayUsePatterns();

// A node that is in no graph. Its copies have its class, and share its shape and attributes.
class NodePattern {
 public:
  static bool CanBeMadeOf(const torch::lazy::NodePtr& node);
  explicit NodePattern(torch::lazy::NodePtr node);

  const Node& node() const { return *node_; }
  // How many references the node has apart from this one.
  long holders() const { return node_.use_count() - 1; }
  // Lets go of the node's operands or buffer. Nothing else may refer to the node.
  void Detach();

  // `number` is its place in the count of `nodes_traced`.
  torch::lazy::NodePtr Copy(const std::vector<torch::lazy::Value>& values,
                            c10::ArrayRef<uint32_t> operands, uint64_t number) const;
  torch::lazy::NodePtr CopyInput(torch::lazy::BackendDataPtr buffer) const;

 private:
  torch::lazy::NodePtr Blank(size_t operands) const;

  torch::lazy::NodePtr node_;
  size_t bytes_;
};

// A new bare value, all but its node.
class ValuePattern {
 public:
  static bool CanBeMadeOf(const XlaValue& value);
  explicit ValuePattern(const XlaValue& value);

  Tensor Copy(torch::lazy::Value node) const;

 private:
  // Has the sizes and strides, and what follows from them.
  c10::intrusive_ptr<c10::TensorImpl> geometry_;
  torch::lazy::BackendDevice device_;
  std::optional<at::ScalarType> logical_type_;
  size_t generation_;
  bool is_cloned_;
  // The method tables of the value, its tensor and its state.
  std::array<void*, 3> classes_;
};

// The node of a value. As for any operator, one that has only a buffer is given a node. Null if it
// has neither, or has a sharding.
const torch::lazy::Value* NodeOf(XlaValue& value);

// From then on, torch_xla's own inputs follow patterns too. `path` is its extension.
void MakeInputsAfterPatterns(const std::string& path);

}  // namespace torch_xla_triton::tensors
