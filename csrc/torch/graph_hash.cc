#include "csrc/torch/graph_hash.h"

#include "csrc/torch/modes.h"
#include "csrc/torch/node_facts.h"
#include "csrc/torch/required_imports.h"

namespace torch_xla_triton::tensors {
namespace {

// The kind of node that this thread is about to make, and what its hash has to include.
thread_local std::optional<std::pair<c10::Symbol, torch::lazy::hash_t>> node_salt;

// Each node's constructor calls this method, and starts its own hash from the result.
torch::lazy::hash_t HashOfKind(const torch::lazy::OpKind* kind) {
  bool is_salted = node_salt && node_salt->first == kind->op;
  return is_salted ? torch::lazy::HashCombine(kind->hash(), node_salt->second) : kind->hash();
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
uint64_t HashOfWiring(const PostOrder& order, const std::vector<size_t>& parameter_numbers,
                      const std::vector<PostOrder::Position>& results) {
  std::vector<uint64_t> hashes(order.nodes.size());
  auto parameter = parameter_numbers.begin();
  for (PostOrder::Position i = 0; i < hashes.size(); ++i) {
    const Node* node = order.nodes[i];
    if (BufferOf(node)) {
      hashes[i] = Mix(1, *parameter++);
      continue;
    }
    uint64_t hash = HidesItsShape(*node) ? std::hash<std::string>()(node->ToString()) : 0;
    // A node can be given a sharding after its users have taken its hash.
    hash = Mix(hash, c10::Uint128Low64(node->hash()));
    for (PostOrder::Position operand : order.OperandsOf(i)) hash = Mix(hash, hashes[operand]);
    hashes[i] = hash;
  }
  // Determinism changes the options of the compilation.
  uint64_t hash = uint64_t(NoteDeterminism(order.nodes));
  for (PostOrder::Position result : results) hash = Mix(hash, hashes[result]);
  return hash;
}

void SaltNodeHashes(const std::string& kind, const std::optional<std::string>& salt) {
  node_salt.reset();
  if (salt) node_salt.emplace(c10::Symbol::fromQualString(kind), torch::lazy::Hash(*salt));
}

void AllowSaltedNodes(const std::string& path) {
  ReplaceRequiredImport(path, "_ZNK5torch4lazy6OpKind4hashEv", HashOfKind);
}

}  // namespace torch_xla_triton::tensors
