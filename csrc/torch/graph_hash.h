// Adds to the hash by which torch_xla finds a compiled graph. compat/graph_hashes.py says why.
#pragma once

#include <torch/csrc/lazy/core/lazy_graph_executor.h>

#include <string>

namespace torch_xla_triton::tensors {

using Executor = torch::lazy::LazyGraphExecutor;

// Says which input each operator reads.
uint64_t HashOfWiring(const Executor::PostOrderData& graph,
                      const std::vector<torch::lazy::Value>& results);
// Every later hash depends on `salt`.
void SaltGraphHashes(const std::string& salt);

}  // namespace torch_xla_triton::tensors
