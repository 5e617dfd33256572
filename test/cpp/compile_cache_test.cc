#include "csrc/pjrt/compile_cache.h"

#include <iostream>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>

#include "csrc/pjrt/plugin.h"
#include "test/cpp/fake_pjrt.h"
#include "test/cpp/testing.h"

// All are on the heap, so that ASan reports one that the cache does not give back.
struct PJRT_LoadedExecutable {
  std::string code;
};
struct PJRT_Executable {
  std::string code;
};
struct PJRT_SerializedExecutable {
  std::string code;
};

namespace torch_xla_triton {
namespace {

int compilations;

PJRT_Api MakeCompiler() {
  PJRT_Api api = fake_pjrt::MakeApi();
  api.PJRT_Client_Compile = [](auto* args) -> PJRT_Error* {
    ++compilations;
    std::string program(args->program->code, args->program->code_size);
    if (program == "nonsense") return new PJRT_Error{"bad program"};
    args->executable = new PJRT_LoadedExecutable{"compiled " + program};
    return nullptr;
  };
  api.PJRT_LoadedExecutable_GetExecutable = [](auto* args) -> PJRT_Error* {
    args->executable = new PJRT_Executable{args->loaded_executable->code};
    return nullptr;
  };
  api.PJRT_Executable_Destroy = [](auto* args) -> PJRT_Error* {
    delete args->executable;
    return nullptr;
  };
  api.PJRT_Executable_Serialize = [](auto* args) -> PJRT_Error* {
    args->serialized_executable = new PJRT_SerializedExecutable{args->executable->code};
    args->serialized_bytes = args->serialized_executable->code.data();
    args->serialized_bytes_size = args->serialized_executable->code.size();
    args->serialized_executable_deleter = [](auto* serialized) { delete serialized; };
    return nullptr;
  };
  api.PJRT_Executable_DeserializeAndLoad = [](auto* args) -> PJRT_Error* {
    CHECK(args->struct_size > PJRT_Executable_DeserializeAndLoad_Args_STRUCT_SIZE);
    std::string code(args->serialized_executable, args->serialized_executable_size);
    if (code.rfind("compiled ", 0) != 0) return new PJRT_Error{"not an executable"};
    args->loaded_executable = new PJRT_LoadedExecutable{code};
    return nullptr;
  };
  return api;
}

struct Cache {
  Cache() : stderr_buffer(std::cerr.rdbuf(warnings.rdbuf())) { compilations = 0; }
  ~Cache() { std::cerr.rdbuf(stderr_buffer); }

  std::string Compile(std::string code, std::string options = "-O2") {
    PJRT_Program program{};
    program.code = code.data();
    program.code_size = code.size();
    PJRT_Client_Compile_Args args{};
    args.program = &program;
    args.compile_options = options.data();
    args.compile_options_size = options.size();
    CheckPjrt(plugin, CompileThroughStore(plugin, store, &args));
    return std::unique_ptr<PJRT_LoadedExecutable>(args.executable)->code;
  }

  std::ostringstream warnings;
  std::streambuf* stderr_buffer;
  PJRT_Api plugin = MakeCompiler();
  std::map<std::string, std::string> entries;
  int hits = 0;
  ExecutableStore store{
      [](auto program, auto options) { return std::string(program).append(options); },
      [this](const std::string& key) {
        return entries.count(key) ? std::optional(entries[key]) : std::nullopt;
      },
      [this](const std::string& key, auto executable) { entries[key] = executable; },
      [this] { ++hits; },
  };
};

TEST(CompilesAndSavesOnAMiss) {
  Cache cache;
  CHECK(cache.Compile("add") == "compiled add");
  CHECK(cache.entries.at("add-O2") == "compiled add");
  cache.Compile("add", "-O0");
  CHECK(compilations == 2 && cache.hits == 0 && cache.entries.size() == 2);
}

TEST(DoesNotCompileOnAHit) {
  Cache cache;
  const std::string with_zero_byte("a\0b", 3);
  cache.Compile(with_zero_byte);
  CHECK(cache.Compile(with_zero_byte) == "compiled " + with_zero_byte);
  CHECK(compilations == 1 && cache.hits == 1 && cache.warnings.str().empty());
}

TEST(OnlyCompilesWhenSwitchedOff) {
  Cache cache;
  cache.store = {[](auto, auto) { return std::nullopt; }, nullptr, nullptr, nullptr};
  CHECK(cache.Compile("add") == "compiled add");
  CHECK(cache.warnings.str().empty());
}

TEST(ReplacesAnEntryThatThePluginRejects) {
  Cache cache;
  cache.entries["add-O2"] = "from another plugin";
  CHECK(cache.Compile("add") == "compiled add");
  CHECK(cache.entries.at("add-O2") == "compiled add" && cache.hits == 0);
  CHECK_CONTAINS(cache.warnings.str(), "could not read the compilation cache: not an executable");
}

TEST(CompilesWhenTheStoreCannotMakeAKey) {
  Cache cache;
  cache.store.key = [](auto, auto) -> std::string { throw std::runtime_error("no home folder"); };
  CHECK(cache.Compile("add") == "compiled add");
  CHECK(cache.entries.empty());
  CHECK_CONTAINS(cache.warnings.str(), "no home folder");
}

TEST(CompilesWhenTheStoreCannotReadOrWrite) {
  Cache cache;
  cache.store.load = [](auto) -> std::string { throw std::runtime_error("permission denied"); };
  cache.store.save = [](auto, auto) { throw std::runtime_error("disk full"); };
  CHECK(cache.Compile("add") == "compiled add");
  CHECK_CONTAINS(cache.warnings.str(), "could not read the compilation cache: permission denied");
  CHECK_CONTAINS(cache.warnings.str(), "could not write the compilation cache: disk full");
}

TEST(CompilesWhenThePluginCannotSerialize) {
  Cache cache;
  cache.plugin.PJRT_Executable_Serialize = [](auto*) { return new PJRT_Error{"unimplemented"}; };
  CHECK(cache.Compile("add") == "compiled add");
  CHECK(cache.entries.empty());
  CHECK_CONTAINS(cache.warnings.str(), "could not write the compilation cache: unimplemented");
}

TEST(PassesOnACompileErrorAndSavesNothing) {
  Cache cache;
  CHECK_THROWS("bad program", cache.Compile("nonsense"));
  CHECK(cache.entries.empty());
}

}  // namespace
}  // namespace torch_xla_triton
