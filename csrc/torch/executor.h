// Steps into the way in which torch_xla runs a graph.
#pragma once

#include <string>

namespace torch_xla_triton::tensors {

// From then on, the hash says which input each operator reads. `path` is torch_xla's extension.
void CompleteGraphHashes(const std::string& path);

}  // namespace torch_xla_triton::tensors
