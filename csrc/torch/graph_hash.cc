#include "csrc/torch/graph_hash.h"

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/lazy/backend/backend_interface.h>

#include <atomic>

namespace torch_xla_triton::tensors {
namespace {

std::atomic<uint64_t> graph_salt;

uint64_t Append(uint64_t hash, uint64_t next) {
  return c10::twang_mix64(c10::twang_mix64(hash) + next);
}

// These are given a shape that their own hash leaves out. Their description has it.
bool HidesItsShape(const torch::lazy::Node& node) {
  return node.op().op == at::aten::exponential || node.op().op == at::aten::bernoulli;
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
    for (const torch::lazy::Output& operand : node->operands())
      hash = Append(hash, hashes[operand.node]);
    if (node->operands().empty() && torch::lazy::getBackend()->GetComputationDataFromNode(node))
      hash = Append(1, *parameter++);
    hashes[node] = hash;
  }
  uint64_t hash = graph_salt;
  for (const torch::lazy::Value& result : results) hash = Append(hash, hashes[result.node.get()]);
  return hash;
}

void SaltGraphHashes(const std::string& salt) { graph_salt = std::hash<std::string>()(salt); }

}  // namespace torch_xla_triton::tensors
