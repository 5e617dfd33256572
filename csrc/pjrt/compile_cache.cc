#include "csrc/pjrt/compile_cache.h"

#include <exception>
#include <iostream>

#include "csrc/pjrt/plugin.h"

namespace torch_xla_triton {
namespace {

PJRT_LoadedExecutable* Deserialize(const PJRT_Api& plugin, PJRT_Client* client,
                                   const std::string& bytes) {
  // Newer plugins insist on fields that follow those of our header.
  struct {
    PJRT_Executable_DeserializeAndLoad_Args args;
    char newer_fields[64];
  } padded{};
  padded.args.struct_size = sizeof(padded);
  padded.args.client = client;
  padded.args.serialized_executable = bytes.data();
  padded.args.serialized_executable_size = bytes.size();
  CheckPjrt(plugin, plugin.PJRT_Executable_DeserializeAndLoad(&padded.args));
  return padded.args.loaded_executable;
}

std::string Serialize(const PJRT_Api& plugin, PJRT_LoadedExecutable* loaded) {
  PJRT_LoadedExecutable_GetExecutable_Args get{PJRT_LoadedExecutable_GetExecutable_Args_STRUCT_SIZE,
                                               nullptr, loaded, nullptr};
  CheckPjrt(plugin, plugin.PJRT_LoadedExecutable_GetExecutable(&get));
  PJRT_Executable_Serialize_Args serialize{};
  serialize.struct_size = PJRT_Executable_Serialize_Args_STRUCT_SIZE;
  serialize.executable = get.executable;
  PJRT_Error* error = plugin.PJRT_Executable_Serialize(&serialize);
  PJRT_Executable_Destroy_Args destroy{PJRT_Executable_Destroy_Args_STRUCT_SIZE, nullptr,
                                       get.executable};
  CheckPjrt(plugin, plugin.PJRT_Executable_Destroy(&destroy));
  CheckPjrt(plugin, error);
  std::string bytes(serialize.serialized_bytes, serialize.serialized_bytes_size);
  serialize.serialized_executable_deleter(serialize.serialized_executable);
  return bytes;
}

void Warn(const char* action, const std::exception& failure) {
  std::cerr << "torch_xla_triton: could not " << action
            << " the compilation cache: " << failure.what() << "\n";
}

}  // namespace

PJRT_Error* CompileThroughStore(const PJRT_Api& plugin, const ExecutableStore& store,
                                PJRT_Client_Compile_Args* args) {
  std::optional<std::string> key;
  try {
    key = store.key({args->program->code, args->program->code_size},
                    {args->compile_options, args->compile_options_size});
    if (std::optional<std::string> stored = key ? store.load(*key) : std::nullopt) {
      args->executable = Deserialize(plugin, args->client, *stored);
      store.count_hit();
      return nullptr;
    }
  } catch (const std::exception& failure) {
    Warn("read", failure);
  }
  if (PJRT_Error* error = plugin.PJRT_Client_Compile(args)) return error;
  try {
    if (key) store.save(*key, Serialize(plugin, args->executable));
  } catch (const std::exception& failure) {
    Warn("write", failure);
  }
  return nullptr;
}

}  // namespace torch_xla_triton
