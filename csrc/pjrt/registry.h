// Registers FFI handlers with a plugin. Each plugin has its own copy of XLA, and so its own
// registry, which torch_xla cannot reach.
#pragma once

#include <string>

#include "pjrt_c_api.h"
#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton {

// All throw std::runtime_error with the plugin's message. Only the CUDA plugin takes stages other
// than execute. A handler's traits come from its own metadata.
void RegisterHandler(const PJRT_Api& plugin, const std::string& name,
                     const XLA_FFI_Handler_Bundle& stages);

// For the CUDA plugin whose layout csrc/ffi/record_abi.h describes.
void RegisterRecordingHandler(const PJRT_Api& plugin, const std::string& name,
                              XLA_FFI_Handler* execute, XLA_FFI_Handler* record);

}  // namespace torch_xla_triton
