// The handlers of the host back end. They pack parameters as the GPU's do, for an interpreter.
#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "csrc/ffi/parameters.h"
#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton {

// In place of a tensor map it gets two 64-bit words: the address, and whether to pad with NaN.
using Interpreter = std::function<void(std::string_view digest, std::array<unsigned, 3> grid,
                                       const std::vector<Parameter>&, const std::vector<Buffer>&)>;

// Call it before the first execution.
void SetInterpreter(Interpreter interpreter);

XLA_FFI_Error* ExecuteOnHost(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* ExecuteBatchOnHost(XLA_FFI_CallFrame* frame);

}  // namespace torch_xla_triton
