// The sizes, strides and offset that a view operator gives on CUDA.
#pragma once

#include "csrc/torch/kernels.h"

namespace torch_xla_triton::tensors {

// Meta tensors, which calls share and none may change.
struct ViewGeometry {
  Tensor source;
  c10::SmallVector<Tensor, 1> results;
};

// `op` takes the arguments of `call`, the first of which is `source`. It raises what CUDA would.
ViewGeometry GeometryOfViews(const c10::OperatorHandle& op, const OperatorCall& call,
                             const Wrapper& source);

}  // namespace torch_xla_triton::tensors
