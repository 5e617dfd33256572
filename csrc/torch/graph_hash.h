// Adds to the hash by which torch_xla finds a compiled graph. compat/graph_hashes.py says why.
#pragma once

#include <string>

namespace torch_xla_triton::tensors {

// From then on, the hash says which input each operator reads. `path` is torch_xla's extension.
void CompleteGraphHashes(const std::string& path);
// Every later hash depends on `salt`.
void SaltGraphHashes(const std::string& salt);

}  // namespace torch_xla_triton::tensors
