#include "csrc/pjrt/adapter.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "csrc/pjrt/peak_memory.h"
#include "csrc/pjrt/plugin.h"
#include "test/cpp/fake_pjrt.h"
#include "test/cpp/testing.h"

namespace torch_xla_triton {
namespace {

PJRT_Api plugin;

Changes Unchanged(std::string_view program, int64_t, const Rehearsal&) {
  return {std::string(program), ""};
}

const PJRT_Api& Adapt(const PJRT_Api& api = plugin, ExecutableStore store = {}) {
  AdaptPlugin(api, "gpu", "", std::move(store), Unchanged);
  return *GetPjrtApi();
}

std::string MessageThroughAdapter(const std::string& message) {
  plugin = fake_pjrt::MakeApi();
  return testing::MessageOf([&] { CheckPjrt(Adapt(), new PJRT_Error{message}); });
}

std::string StartingError() {
  const PJRT_Api& api = *GetPjrtApi();
  PJRT_Plugin_Initialize_Args args{PJRT_Plugin_Initialize_Args_STRUCT_SIZE, nullptr};
  PJRT_Error* error = api.PJRT_Plugin_Initialize(&args);
  PJRT_Error_GetCode_Args code{PJRT_Error_GetCode_Args_STRUCT_SIZE, nullptr, error, {}};
  CHECK(api.PJRT_Error_GetCode(&code) == nullptr);
  CHECK(code.code == PJRT_Error_Code_FAILED_PRECONDITION);
  return testing::MessageOf([&] { CheckPjrt(api, error); });
}

// This case comes first, since it needs an adapter that nothing has touched.
TEST(RefusesToStartBeforeInit) { CHECK_CONTAINS(StartingError(), "init() has not been called"); }

TEST(RefusesToStartWithTheSameReasonEveryTime) {
  plugin = fake_pjrt::MakeApi();
  Adapt();
  RefuseToStart("no GPU can be seen");
  CHECK(StartingError() == "no GPU can be seen");
  CHECK(StartingError() == "no GPU can be seen");
  CHECK(Adapt().PJRT_Client_AddressableDevices == plugin.PJRT_Client_AddressableDevices);
}

TEST(RenamesThePlatform) {
  plugin = fake_pjrt::MakeApi();
  PJRT_Client_PlatformName_Args args{};
  CHECK(Adapt().PJRT_Client_PlatformName(&args) == nullptr);
  CHECK(std::string_view(args.platform_name, args.platform_name_size) == "gpu");
  CHECK(plugin.PJRT_Client_PlatformName == nullptr);
}

TEST(CopiesATableThatIsLongerThanOurs) {
  static struct {
    PJRT_Api api;
    int64_t newer_entries[40];
  } longer{fake_pjrt::MakeApi(), {}};
  longer.api.struct_size = sizeof(longer);
  longer.newer_entries[39] = 42;
  const auto& adapted = reinterpret_cast<const decltype(longer)&>(Adapt(longer.api));
  CHECK(adapted.api.struct_size == sizeof(longer));
  CHECK(adapted.newer_entries[39] == 42);
}

TEST(ReadsNoFurtherThanAShorterTable) {
  plugin = fake_pjrt::MakeApi();
  plugin.struct_size = offsetof(PJRT_Api, PJRT_Buffer_Delete);
  plugin.PJRT_Buffer_Delete = [](auto*) -> PJRT_Error* { return nullptr; };
  CHECK(Adapt().struct_size == plugin.struct_size);
  CHECK(Adapt().PJRT_Buffer_Delete == nullptr);
}

TEST(ResetsThePeakOfTheNextQuerysDeviceOnly) {
  struct ClearArgs {
    size_t struct_size;
    void *extension_start, *device;
  };
  static std::vector<void*> cleared;
  static struct {
    PJRT_Api api;
    PJRT_Error* (*newer_entries[141 - sizeof(PJRT_Api) / sizeof(void*)])(ClearArgs*);
  } longer{fake_pjrt::MakeApi(), {}};
  longer.api.struct_size = sizeof(longer);
  longer.api.PJRT_Device_MemoryStats = [](auto*) -> PJRT_Error* { return nullptr; };
  std::end(longer.newer_entries)[-1] = [](ClearArgs* args) -> PJRT_Error* {
    cleared.push_back(args->device);
    return nullptr;
  };
  const PJRT_Api& api = Adapt(longer.api);
  char devices[3];
  for (char& device : devices) {
    if (&device == &devices[1]) ResetPeakAtNextQuery();
    PJRT_Device_MemoryStats_Args args{};
    args.device = reinterpret_cast<PJRT_Device*>(&device);
    CHECK(api.PJRT_Device_MemoryStats(&args) == nullptr);
  }
  CHECK(cleared == std::vector<void*>{&devices[1]});
}

TEST(PadsExecuteOptionsWithZeros) {
  constexpr size_t kTorchXlaSize = 80;
  static std::vector<char> seen;
  plugin = fake_pjrt::MakeApi();
  plugin.PJRT_LoadedExecutable_Execute = [](auto* args) {
    auto* bytes = reinterpret_cast<char*>(args->options);
    seen.assign(bytes, bytes + args->options->struct_size);
    return new PJRT_Error{"out of memory"};
  };
  PJRT_ExecuteOptions options;
  std::memset(&options, 1, sizeof(options));
  options.struct_size = kTorchXlaSize;
  PJRT_LoadedExecutable_Execute_Args args{};
  args.options = &options;

  CHECK_THROWS("out of memory", CheckPjrt(plugin, Adapt().PJRT_LoadedExecutable_Execute(&args)));
  CHECK(seen.size() >= PJRT_ExecuteOptions_STRUCT_SIZE);
  auto newer = seen.begin() + kTorchXlaSize;
  CHECK(std::all_of(seen.begin() + sizeof(size_t), newer, [](char byte) { return byte == 1; }));
  CHECK(std::all_of(newer, seen.end(), [](char byte) { return byte == 0; }));
  CHECK(args.options == &options && options.struct_size == kTorchXlaSize);
}

TEST(CompilesThroughTheStore) {
  plugin = fake_pjrt::MakeApi();
  plugin.PJRT_Client_Compile = [](auto*) { return new PJRT_Error{"bad program"}; };
  int lookups = 0;
  ExecutableStore store;
  store.key = [&](auto, auto) {
    ++lookups;
    return std::nullopt;
  };
  PJRT_Program program{};
  PJRT_Client_Compile_Args args{};
  args.program = &program;
  CHECK_THROWS("bad program", CheckPjrt(plugin, Adapt(plugin, store).PJRT_Client_Compile(&args)));
  CHECK(lookups == 1);
}

TEST(AddsItsOwnCompileOptions) {
  plugin = fake_pjrt::MakeApi();
  plugin.PJRT_Client_Compile = [](PJRT_Client_Compile_Args* args) {
    return new PJRT_Error{std::string(args->compile_options, args->compile_options_size)};
  };
  ExecutableStore store;
  store.key = [](auto, auto) { return std::nullopt; };
  AdaptPlugin(plugin, "gpu", " and ours", store,
              [](auto...) { return Changes{"", " and its own"}; });
  PJRT_Program program{0, nullptr, nullptr, 0, "hlo", 3};
  PJRT_Client_Compile_Args args{0, nullptr, nullptr, &program, "theirs", 6, nullptr};
  CHECK_THROWS("theirs and ours and its own",
               CheckPjrt(plugin, GetPjrtApi()->PJRT_Client_Compile(&args)));
  CHECK(args.compile_options_size == 6);
}

std::string CompiledProgram(std::string_view format, Rewrite rewrite) {
  plugin = fake_pjrt::MakeApi();
  plugin.PJRT_Client_Compile = [](PJRT_Client_Compile_Args* args) {
    return new PJRT_Error{std::string(args->program->code, args->program->code_size)};
  };
  ExecutableStore store;
  store.key = [](auto, auto) { return std::nullopt; };
  AdaptPlugin(plugin, "gpu", "", store, std::move(rewrite));
  char code[] = "original";
  PJRT_Program program{0, nullptr, code, 8, format.data(), format.size()};
  PJRT_Client_Compile_Args args{0, nullptr, nullptr, &program, "", 0, nullptr};
  const PJRT_Api& adapter = *GetPjrtApi();
  return testing::MessageOf([&] { CheckPjrt(adapter, adapter.PJRT_Client_Compile(&args)); });
}

TEST(RewritesHloWhereItCan) {
  auto extend = [](std::string_view program, auto...) {
    return Changes{std::string(program) + ", rewritten", ""};
  };
  CHECK(CompiledProgram("hlo", extend) == "original, rewritten");
  CHECK(CompiledProgram("mlir", extend) == "original");
  CHECK(CompiledProgram("hlo", Unchanged) == "original");
  CHECK(CompiledProgram("hlo", [](auto...) -> Changes { throw std::runtime_error("planned"); }) ==
        "torch_xla_triton could not rewrite a graph. planned");
}

TEST(RehearsesAProgramAndFreesIt) {
  static std::string compiled;
  static int freed;
  plugin = fake_pjrt::MakeApi();
  plugin.PJRT_Client_Compile = [](auto* args) -> PJRT_Error* {
    compiled = std::string(args->program->code, args->program->code_size) +
               std::string(args->compile_options, args->compile_options_size);
    return compiled[0] == '?' ? new PJRT_Error{"bad program"} : nullptr;
  };
  plugin.PJRT_LoadedExecutable_GetExecutable = [](auto*) -> PJRT_Error* { return nullptr; };
  plugin.PJRT_Executable_OptimizedProgram = [](auto* args) -> PJRT_Error* {
    if (args->program->code) compiled.copy(args->program->code, args->program->code_size);
    args->program->code_size = compiled.size();
    return nullptr;
  };
  auto count = [](auto*) -> PJRT_Error* {
    ++freed;
    return nullptr;
  };
  plugin.PJRT_Executable_Destroy = count;
  plugin.PJRT_LoadedExecutable_Destroy = count;
  ExecutableStore store;
  store.key = [](auto, auto) { return std::nullopt; };

  Rehearsal rehearsal{plugin, store, nullptr, " with options"};
  CHECK(rehearsal.Optimize("sketch") == "sketch with options");
  CHECK_THROWS("bad program", rehearsal.Optimize("?"));
  CHECK(freed == 2);
}

TEST(OffersAProfilerOfTheSizeThatTorchXlaWants) {
  struct Extension {
    PJRT_Extension_Base base;
    size_t* table;
  };
  size_t longer_table[13] = {sizeof(longer_table), 0, 1, 2, 3, 4, 5, 6, 7, 8};
  Extension theirs{{sizeof(theirs), PJRT_Extension_Type_Profiler, nullptr}, longer_table};
  plugin = fake_pjrt::MakeApi();
  plugin.extension_start = &theirs.base;
  auto* ours = reinterpret_cast<const Extension*>(Adapt().extension_start);
  CHECK(ours->base.type == PJRT_Extension_Type_Profiler && ours->base.next == &theirs.base);
  CHECK(ours->table[0] == 80 && std::equal(ours->table + 1, ours->table + 10, longer_table + 1));
}

TEST(SaysHowToFindAKernelThatFaulted) {
  for (std::string fault :
       {"CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered",
        "CUDA_ERROR_MISALIGNED_ADDRESS", "CUDA_ERROR_ASSERT", "CUDA_ERROR_LAUNCH_FAILED"}) {
    CHECK_CONTAINS(MessageThroughAdapter(fault), fault);
    CHECK_CONTAINS(MessageThroughAdapter(fault), "CUDA_LAUNCH_BLOCKING=1");
  }
}

TEST(LeavesOtherErrorsAlone) {
  for (std::string message :
       {"out of memory", "Triton kernel 'add' failed: CUDA_ERROR_ILLEGAL_ADDRESS"}) {
    CHECK(MessageThroughAdapter(message) == message);
  }
}

TEST(OpensOnlyAPluginWithOurApi) {
  CHECK_THROWS("absent_plugin.so", OpenPlugin("./absent_plugin.so"));
  CHECK_THROWS("libm.so.6 is not a PJRT plugin", OpenPlugin("libm.so.6"));

  // The empty path opens this program, whose GetPjrtApi serves the adapted table.
  auto open = [](int major, int minor) {
    plugin = fake_pjrt::MakeApi();
    plugin.pjrt_api_version.major_version = major;
    plugin.pjrt_api_version.minor_version = minor;
    Adapt();
    return &OpenPlugin("");
  };
  const PJRT_Api* newer = open(PJRT_API_MAJOR, PJRT_API_MINOR + 34);
  CHECK(newer == GetPjrtApi());
  CHECK_THROWS("has PJRT API 0.1,", open(PJRT_API_MAJOR, 1));
  CHECK_THROWS("does not support", open(PJRT_API_MAJOR + 1, PJRT_API_MINOR));
}

}  // namespace
}  // namespace torch_xla_triton
