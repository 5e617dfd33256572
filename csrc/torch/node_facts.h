// What we can tell about one of torch_xla's nodes, whose classes have no headers.
// `CostOf` and `ShapeOf` need the lock of exclusive.h.
#pragma once

#include <c10/util/hash.h>

#include <atomic>

#include "csrc/torch/lazy_state.h"

namespace torch_xla_triton::tensors {

// How many nodes with operands all threads have made.
inline std::atomic<uint64_t> nodes_traced = 0;
// For each new node that has operands. It keeps the node's place in that count, and which of its
// optional operands are absent.
void StampNode(Node& node, torch::lazy::OpList operands);
// Gives a copy of such a node its own place.
void Renumber(Node& node, uint64_t number);
// How many nodes have been made since such a node. It wraps around.
uint32_t AgeOf(const Node& node);

// An input or a constant.
inline bool IsLeaf(const Node& node) { return node.operands_.empty(); }
inline torch::lazy::Value ValueAt(const Node& node, size_t operand) {
  return {node.operands_[operand], node.operand(operand).index};
}
// A computation that we added as one node, or a custom call.
bool IsCall(const Node& node);
// A call that gives its operands back. See Note [Checks] in xla/checks.py.
bool IsCheck(const Node& node);
bool IsCollective(const Node& node);
// One of torch_xla's own matrix products or convolutions.
bool IsProduct(const Node& node);
// A reshape, permutation or broadcast. It is cheaper to repeat than to keep.
bool IsView(const Node& node);
bool IsCast(const Node& node);
// Whether only views and casts lie between it and a leaf.
bool IsViewOfLeaf(const Node& node);

struct Cost {
  // Matrix products and convolutions. A compiled function counts as one at least.
  uint32_t products = 0;
  bool is_compiled = false, is_launch = false, has_collectives = false;
  bool may_have_checks = false;
};
Cost CostOf(const Node& node);

struct ShapeFacts {
  uint64_t hash;
  int64_t bytes;
  at::DimVector sizes;

  bool is_scalar() const { return sizes.empty(); }
};
// It lasts until the next call.
const ShapeFacts& ShapeOf(const Node& node, size_t output);

// The hash of its operator and attributes.
torch::lazy::hash_t OwnHash(const Node& node);
// torch_xla finds compiled graphs by a hash that also covers all that a node is made from. This
// gives a node whose operands have changed the hash that it would have if it were made now.
void Rehash(const Node& node);

inline uint64_t Mix(uint64_t hash, uint64_t next) {
  return c10::twang_mix64(c10::twang_mix64(hash) + next);
}
inline uint64_t Folded(const torch::lazy::hash_t& hash) {
  return Mix(c10::Uint128High64(hash), c10::Uint128Low64(hash));
}

}  // namespace torch_xla_triton::tensors
