// Adds to the hash by which torch_xla finds a compiled graph. xla/graph_hashes.py says why.
#pragma once

#include <torch/csrc/lazy/core/lazy_graph_executor.h>

#include <optional>
#include <string>

namespace torch_xla_triton::tensors {

using Executor = torch::lazy::LazyGraphExecutor;

// Says which input each operator reads.
uint64_t HashOfWiring(const Executor::PostOrderData& graph,
                      const std::vector<torch::lazy::Value>& results);
// The hashes of the nodes of this kind that the calling thread makes depend on `salt`, until the
// next call. It needs `AllowSaltedNodes`, which takes the path of torch_xla's extension.
void SaltNodeHashes(const std::string& kind, const std::optional<std::string>& salt);
void AllowSaltedNodes(const std::string& path);

}  // namespace torch_xla_triton::tensors
