// The handlers of the GPU back end. They are thread-safe and never touch Python.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton {

inline constexpr char kKernelTrialTarget[] = "triton_kernel_trial";

// Launches a kernel on XLA's stream, or into the stream's capture.
XLA_FFI_Error* ExecuteOnGpu(XLA_FFI_CallFrame* frame);

// The same, but kept out of command buffers and waited for, so that a fault names its kernel.
XLA_FFI_Error* ExecuteOnGpuAndWait(XLA_FFI_CallFrame* frame);

// Adds a kernel to a command buffer, or updates its addresses there. See record_abi.h.
XLA_FFI_Error* RecordOnGpu(XLA_FFI_CallFrame* frame);

// Times a kernel. Its results are the launch's, then a buffer that is written to empty the L2
// cache, then the median in milliseconds. Each result named in `aliases` is a copy, and is
// restored from its operand before every run.
XLA_FFI_Error* TimeOnGpu(XLA_FFI_CallFrame* frame);

}  // namespace torch_xla_triton
