#include "csrc/torch/executor.h"

#include "csrc/linking/imports.h"
#include "csrc/torch/graph_hash.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr char kRunPostOrder[] =
    "_ZN5torch4lazy17LazyGraphExecutor12RunPostOrderERKSt6vectorINS0_5ValueESaIS3_EEPNS1_"
    "20SyncTensorCollectionE";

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

}  // namespace torch_xla_triton::tensors
