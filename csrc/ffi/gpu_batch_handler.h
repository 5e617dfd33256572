// Runs a batch as a CUDA graph of our own. Thread-safe, and never touches Python.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton {

// The graph is kept, and a later call updates only the launches whose buffers have moved.
XLA_FFI_Error* ExecuteBatchOnGpu(XLA_FFI_CallFrame* frame);

}  // namespace torch_xla_triton
