// Functionalization runs an in-place operator on meta tensors first, only for its errors. Many of
// those kernels are written in Python, and take longer than all the rest of the call.
#pragma once

#include <string>

namespace torch_xla_triton::tensors {

// From then on, an operator on XLA tensors skips such a run if an equal one has passed. The
// operator must change nothing but the elements of its first argument, which it gives back.
void SkipRepeatedMetaRuns(const std::string& name);

}  // namespace torch_xla_triton::tensors
