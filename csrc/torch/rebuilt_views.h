// The gradient of a view whose base was written after the view was taken.
//
// Autograd gives such a view a new history. On CUDA that is an `as_strided` of the base, whose
// backward pass makes a new tensor. On XLA it repeats the view's operators, whose backward passes
// give views of the incoming gradient. A leaf would take one as its `grad`, and the next update of
// that would change a tensor of the user's, or another leaf's `grad`.
#pragma once

namespace torch_xla_triton::tensors {

void CopyGradientsOfRebuiltViews();

}  // namespace torch_xla_triton::tensors
