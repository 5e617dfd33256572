// Compilation through a store of serialized executables.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "pjrt_c_api.h"

namespace torch_xla_triton {

struct ExecutableStore {
  // No key means that the store is switched off.
  std::function<std::optional<std::string>(std::string_view program, std::string_view options)> key;
  std::function<std::optional<std::string>(const std::string& key)> load;
  std::function<void(const std::string& key, std::string_view executable)> save;
  std::function<void()> count_hit;
};

// A store that fails, or an entry that the plugin rejects, costs a compilation and nothing more.
PJRT_Error* CompileThroughStore(const PJRT_Api& plugin, const ExecutableStore& store,
                                PJRT_Client_Compile_Args* args);

}  // namespace torch_xla_triton
