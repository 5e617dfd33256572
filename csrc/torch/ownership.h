// Decides which buffers a graph may reuse. See Note [Ownership] in runtime/execution.py.
#pragma once

#include "csrc/torch/history.h"
#include "csrc/torch/post_order.h"

namespace torch_xla_triton::tensors {

// The positions of the graph's parameters that something else can still read. The roots of `order`
// and the `versions` are the holders that end with this graph.
std::vector<int64_t> StillReadable(PostOrder order,
                                   const std::vector<torch::lazy::BackendDataPtr>& parameters,
                                   const std::vector<const Version*>& versions);

// The same for the inputs of a recorded graph. The tensors at the positions `given_up`, and their
// aliases, will not be read again before they get other values.
std::vector<int64_t> StillReadable(const std::vector<Tensor>& inputs,
                                   const std::vector<int64_t>& given_up);

}  // namespace torch_xla_triton::tensors
