#include "csrc/pjrt/rehearsal.h"

#include <memory>

#include "csrc/pjrt/plugin.h"

namespace torch_xla_triton {

std::string Rehearsal::Optimize(std::string program) const {
  constexpr std::string_view kFormat = "hlo";
  PJRT_Program given{PJRT_Program_STRUCT_SIZE, nullptr,        program.data(),
                     program.size(),           kFormat.data(), kFormat.size()};
  PJRT_Client_Compile_Args compile{};
  compile.struct_size = PJRT_Client_Compile_Args_STRUCT_SIZE;
  compile.client = client;
  compile.program = &given;
  compile.compile_options = options.data();
  compile.compile_options_size = options.size();
  CheckPjrt(plugin, CompileThroughStore(plugin, store, &compile));
  std::shared_ptr<PJRT_LoadedExecutable> loaded(compile.executable, [&](auto* executable) {
    PJRT_LoadedExecutable_Destroy_Args args{PJRT_LoadedExecutable_Destroy_Args_STRUCT_SIZE, nullptr,
                                            executable};
    plugin.PJRT_LoadedExecutable_Destroy(&args);
  });

  PJRT_LoadedExecutable_GetExecutable_Args get{PJRT_LoadedExecutable_GetExecutable_Args_STRUCT_SIZE,
                                               nullptr, loaded.get(), nullptr};
  CheckPjrt(plugin, plugin.PJRT_LoadedExecutable_GetExecutable(&get));
  std::shared_ptr<PJRT_Executable> compiled(get.executable, [&](auto* executable) {
    PJRT_Executable_Destroy_Args args{PJRT_Executable_Destroy_Args_STRUCT_SIZE, nullptr,
                                      executable};
    plugin.PJRT_Executable_Destroy(&args);
  });

  // The first call gives the size.
  PJRT_Program optimized{};
  optimized.struct_size = PJRT_Program_STRUCT_SIZE;
  PJRT_Executable_OptimizedProgram_Args read{PJRT_Executable_OptimizedProgram_Args_STRUCT_SIZE,
                                             nullptr, compiled.get(), &optimized};
  CheckPjrt(plugin, plugin.PJRT_Executable_OptimizedProgram(&read));
  std::string bytes(optimized.code_size, '\0');
  optimized.code = bytes.data();
  CheckPjrt(plugin, plugin.PJRT_Executable_OptimizedProgram(&read));
  return bytes;
}

}  // namespace torch_xla_triton
