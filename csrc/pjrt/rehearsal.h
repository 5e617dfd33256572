// Compiles a program that will never run, to learn what XLA makes of it.
#pragma once

#include <string>
#include <string_view>

#include "csrc/pjrt/compile_cache.h"
#include "pjrt_c_api.h"

namespace torch_xla_triton {

struct Rehearsal {
  const PJRT_Api& plugin;
  const ExecutableStore& store;
  PJRT_Client* client;
  // The CompileOptionsProto of the compilation that is under way.
  std::string options;

  // From an HloModuleProto to the optimized HloModuleProtoWithConfig. Throws std::runtime_error
  // with the plugin's message.
  std::string Optimize(std::string program) const;
};

}  // namespace torch_xla_triton
