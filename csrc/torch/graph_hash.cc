#include "csrc/torch/graph_hash.h"

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/lazy/backend/backend_interface.h>
#include <torch/csrc/lazy/core/lazy_graph_executor.h>

#include <atomic>

#include "csrc/linking/imports.h"

namespace torch_xla_triton::tensors {
namespace {

using Executor = torch::lazy::LazyGraphExecutor;

constexpr char kRunPostOrder[] =
    "_ZN5torch4lazy17LazyGraphExecutor12RunPostOrderERKSt6vectorINS0_5ValueESaIS3_EEPNS1_"
    "20SyncTensorCollectionE";

std::atomic<uint64_t> graph_salt;

uint64_t Append(uint64_t hash, uint64_t next) {
  return c10::twang_mix64(c10::twang_mix64(hash) + next);
}

// These are given a shape that their own hash leaves out. Their description has it.
bool HidesItsShape(const torch::lazy::Node& node) {
  return node.op().op == at::aten::exponential || node.op().op == at::aten::bernoulli;
}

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

// torch_xla calls this method for each graph, before it looks the collection's hash up.
Executor::PostOrderData RunPostOrder(Executor* executor,
                                     const std::vector<torch::lazy::Value>& results,
                                     Executor::SyncTensorCollection* collection) {
  Executor::PostOrderData graph = executor->Executor::RunPostOrder(results, collection);
  collection->hash =
      torch::lazy::HashCombine(collection->hash, torch::lazy::Hash(HashOfWiring(graph, results)));
  return graph;
}

}  // namespace

void CompleteGraphHashes(const std::string& path) {
  TORCH_CHECK(ReplaceImport(path, kRunPostOrder, reinterpret_cast<void*>(RunPostOrder)),
              "torch_xla_triton needs PyPI's build of torch_xla 2.9.0, which ", path, " is not.");
}

void SaltGraphHashes(const std::string& salt) { graph_salt = std::hash<std::string>()(salt); }

}  // namespace torch_xla_triton::tensors
