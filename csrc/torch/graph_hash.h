// Adds to the hash by which torch_xla finds a compiled graph. xla/graph_hashes.py says why.
#pragma once

#include <optional>
#include <string>

#include "csrc/torch/post_order.h"

namespace torch_xla_triton::tensors {

// A hash that says which input each operator reads. `parameter_numbers` has one for each input
// node.
uint64_t HashOfWiring(const PostOrder& order, const std::vector<size_t>& parameter_numbers,
                      const std::vector<PostOrder::Position>& results);
// The hashes of the nodes of this kind that the calling thread makes depend on `salt`, until the
// next call. It needs `AllowSaltedNodes`, which takes the path of torch_xla's extension.
void SaltNodeHashes(const std::string& kind, const std::optional<std::string>& salt);
void AllowSaltedNodes(const std::string& path);

}  // namespace torch_xla_triton::tensors
