// Decides which buffers a graph may reuse. See Note [Ownership] in runtime/execution.py.
#pragma once

#include "csrc/torch/history.h"
#include "csrc/torch/post_order.h"

namespace torch_xla_triton::tensors {

// What holds a graph's values only until it has run, beside its roots.
struct EndingHolders {
  std::vector<const Version*> versions;
  // Operands of a later part's nodes, which will be given the results' buffers.
  std::vector<const torch::lazy::NodePtr*> operands;
};

// The positions of the graph's parameters that something else can still read.
std::vector<int64_t> StillReadable(PostOrder order,
                                   const std::vector<torch::lazy::BackendDataPtr>& parameters,
                                   const EndingHolders& ending);

// The same for the inputs of a recorded graph. The tensors at the positions `given_up`, and their
// aliases, will not be read again before they get other values.
std::vector<int64_t> StillReadable(const std::vector<Tensor>& inputs,
                                   const std::vector<int64_t>& given_up);

}  // namespace torch_xla_triton::tensors
