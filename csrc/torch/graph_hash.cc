#include "csrc/torch/graph_hash.h"

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/lazy/backend/backend_interface.h>

#include "csrc/linking/imports.h"
#include "csrc/torch/modes.h"

namespace torch_xla_triton::tensors {
namespace {

// The kind of node that this thread is about to make, and what its hash has to include.
thread_local std::optional<std::pair<c10::Symbol, torch::lazy::hash_t>> node_salt;

// Each node's constructor calls this method, and starts its own hash from the result.
torch::lazy::hash_t HashOfKind(const torch::lazy::OpKind* kind) {
  bool is_salted = node_salt && node_salt->first == kind->op;
  return is_salted ? torch::lazy::HashCombine(kind->hash(), node_salt->second) : kind->hash();
}

uint64_t Append(uint64_t hash, uint64_t next) {
  return c10::twang_mix64(c10::twang_mix64(hash) + next);
}

// These are given a shape that their own hash leaves out. Their description has it.
bool HidesItsShape(const torch::lazy::Node& node) {
  static const c10::Symbol sharding = c10::Symbol::fromQualString("xla::custom_sharding");
  c10::Symbol kind = node.op().op;
  return kind == at::aten::exponential || kind == at::aten::bernoulli || kind == sharding;
}

}  // namespace

// An input's hash is its parameter's number, and an operator's is made of its operands', in order.
// So a value that was traced twice hashes as one that was traced once.
uint64_t HashOfWiring(const Executor::PostOrderData& graph,
                      const std::vector<torch::lazy::Value>& results) {
  ska::flat_hash_map<const torch::lazy::Node*, uint64_t> hashes;
  hashes.reserve(graph.post_order.size());
  auto parameter = graph.parameter_sequence.begin();
  for (const torch::lazy::Node* node : graph.post_order) {
    uint64_t hash = HidesItsShape(*node) ? std::hash<std::string>()(node->ToString()) : 0;
    // A node can be given a sharding after its users have taken its hash.
    hash = Append(hash, c10::Uint128Low64(node->hash()));
    for (const torch::lazy::Output& operand : node->operands())
      hash = Append(hash, hashes[operand.node]);
    if (node->operands().empty() && torch::lazy::getBackend()->GetComputationDataFromNode(node))
      hash = Append(1, *parameter++);
    hashes[node] = hash;
  }
  // It decides the options of the compilation.
  uint64_t hash = uint64_t(NoteDeterminism(graph.post_order));
  for (const torch::lazy::Value& result : results) hash = Append(hash, hashes[result.node.get()]);
  return hash;
}

void SaltNodeHashes(const std::string& kind, const std::optional<std::string>& salt) {
  node_salt.reset();
  if (salt) node_salt.emplace(c10::Symbol::fromQualString(kind), torch::lazy::Hash(*salt));
}

void AllowSaltedNodes(const std::string& path) {
  TORCH_CHECK(
      ReplaceImport(path, "_ZNK5torch4lazy6OpKind4hashEv", reinterpret_cast<void*>(HashOfKind)),
      "torch_xla_triton needs PyPI's build of torch_xla 2.9.0, which ", path, " is not.");
}

}  // namespace torch_xla_triton::tensors
