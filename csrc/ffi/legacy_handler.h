// Runs functions with XLA's retired custom-call signature from inside an FFI handler.
#pragma once

#include <cstddef>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton {

// `buffers` holds the operands, then the results.
using LegacyFunction = void (*)(void* stream, void** buffers, const char* opaque, size_t size);

void AddLegacyFunction(const std::string& name, LegacyFunction function);

// Both call the function that the `function` attribute names, with the `opaque` attribute.
// On the host the stream is null.
XLA_FFI_Error* ExecuteLegacyOnGpu(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* ExecuteLegacyOnHost(XLA_FFI_CallFrame* frame);

}  // namespace torch_xla_triton
