// Errors that the plugin's FFI functions return.
#pragma once

#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace torch_xla_triton {

inline void CheckFfi(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  if (error == nullptr) return;
  // Newer plugins also write an error code after the message.
  struct {
    XLA_FFI_Error_GetMessage_Args args;
    int64_t code;
  } details{{sizeof(details), nullptr, error, nullptr}, 0};
  api->XLA_FFI_Error_GetMessage(&details.args);
  std::string message = details.args.message;
  xla::ffi::internal::DestroyError(api, error);
  throw std::runtime_error(message);
}

}  // namespace torch_xla_triton
