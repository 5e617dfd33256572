// A stock PJRT plugin, loaded from disk.
#pragma once

#include <string>

#include "pjrt_c_api.h"

namespace torch_xla_triton {

// Throws std::runtime_error if `path` is not a PJRT plugin of our major version.
const PJRT_Api& OpenPlugin(const std::string& path);

// Destroys `error` and throws its message as a std::runtime_error, unless it is null.
void CheckPjrt(const PJRT_Api& plugin, PJRT_Error* error);

}  // namespace torch_xla_triton
