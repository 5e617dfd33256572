#include "csrc/pjrt/registry.h"

#include "csrc/ffi/gpu_handlers.h"
#include "test/cpp/fake_ffi.h"
#include "test/cpp/fake_pjrt.h"
#include "test/cpp/testing.h"

namespace torch_xla_triton {
namespace {

// The plugins' side of the two extensions.
struct GpuArgs {
  size_t struct_size;
  const char* name;
  size_t name_size;
  int api_version;
  XLA_FFI_Handler *instantiate, *prepare, *initialize, *execute;
};

struct HostArgs {
  size_t struct_size;
  const char* name;
  size_t name_size;
  XLA_FFI_Handler* execute;
  const char* platform;
  size_t platform_size;
  uint32_t traits;
};

struct Registration {
  std::string platform;
  std::vector<XLA_FFI_Handler*> stages;
};

std::map<std::string, Registration> registered;

bool Add(std::string name, Registration registration) {
  return registered.emplace(std::move(name), std::move(registration)).second;
}

PJRT_Error* RegisterOnGpu(GpuArgs* args) {
  CHECK(args->struct_size == sizeof(GpuArgs) && args->api_version == 1);
  fake_ffi::TraitsOf(args->execute);
  bool added = Add({args->name, args->name_size},
                   {"CUDA", {args->instantiate, args->prepare, args->initialize, args->execute}});
  return added ? nullptr : new PJRT_Error{"duplicate handler"};
}

PJRT_Error* RegisterOnHost(HostArgs* args) {
  CHECK(args->struct_size == sizeof(HostArgs));
  bool added =
      Add({args->name, args->name_size}, {{args->platform, args->platform_size}, {args->execute}});
  return added ? nullptr : new PJRT_Error{"duplicate handler"};
}

XLA_FFI_Error* RegisterThroughFfi(XLA_FFI_Handler_Register_Args* known) {
  auto* args = reinterpret_cast<record::RegisterArgs*>(known);
  CHECK(args->struct_size == sizeof(*args));
  bool added = Add(
      {args->name.ptr, args->name.len},
      {{args->platform.ptr, args->platform.len}, {args->first_four_stages.execute, args->record}});
  return added ? nullptr : new XLA_FFI_Error{"duplicate handler"};
}

struct Plugin {
  enum Kind { kHost, kCuda };

  explicit Plugin(Kind kind) {
    registered.clear();
    api.extension_start = &profiler;
    if (kind == kCuda) ffi.base.next = &gpu.base;
  }

  struct {
    PJRT_Extension_Base base;
    decltype(&RegisterOnGpu) register_handler;
  } gpu{{sizeof(gpu), PJRT_Extension_Type_Gpu_Custom_Call, nullptr}, RegisterOnGpu};
  struct {
    PJRT_Extension_Base base;
    void *register_type, *add_user_data;
    decltype(&RegisterOnHost) register_handler;
  } ffi{{sizeof(ffi), PJRT_Extension_Type_FFI, nullptr}, nullptr, nullptr, RegisterOnHost};
  PJRT_Extension_Base profiler{sizeof(profiler), PJRT_Extension_Type_Profiler, &ffi.base};
  PJRT_Api api = fake_pjrt::MakeApi();
};

const XLA_FFI_Handler_Bundle kOnlyExecute = {nullptr, nullptr, nullptr, ExecuteOnGpu};

TEST(GivesTheCudaPluginAllFourStages) {
  Plugin plugin(Plugin::kCuda);
  RegisterHandler(plugin.api, "add", {TimeOnGpu, RecordOnGpu, ExecuteOnGpuAndWait, ExecuteOnGpu});
  CHECK(registered.at("add").platform == "CUDA");
  CHECK(registered.at("add").stages ==
        std::vector{TimeOnGpu, RecordOnGpu, ExecuteOnGpuAndWait, ExecuteOnGpu});
}

TEST(GivesTheHostPluginOnlyTheExecuteStage) {
  Plugin plugin(Plugin::kHost);
  RegisterHandler(plugin.api, "add", kOnlyExecute);
  CHECK(registered.at("add").platform == "Host");
  CHECK(registered.at("add").stages.at(0) == ExecuteOnGpu);
  CHECK_THROWS("only the execute stage of 'staged'",
               RegisterHandler(plugin.api, "staged", {nullptr, TimeOnGpu, nullptr, ExecuteOnGpu}));
}

TEST(ThrowsThePluginsError) {
  for (Plugin::Kind kind : {Plugin::kHost, Plugin::kCuda}) {
    Plugin plugin(kind);
    RegisterHandler(plugin.api, "add", kOnlyExecute);
    CHECK_THROWS("duplicate handler", RegisterHandler(plugin.api, "add", kOnlyExecute));
  }
}

TEST(RejectsAPluginWhoseExtensionIsMissingOrShort) {
  CHECK_THROWS("takes no FFI handlers", RegisterHandler(fake_pjrt::MakeApi(), "add", kOnlyExecute));
  Plugin plugin(Plugin::kHost);
  plugin.ffi.base.struct_size -= sizeof(void*);
  CHECK_THROWS("takes no FFI handlers", RegisterHandler(plugin.api, "add", kOnlyExecute));
}

TEST(RegistersTheRecordStageThroughTheFfiTable) {
  fake_ffi::Api().XLA_FFI_Handler_Register = RegisterThroughFfi;
  auto register_on = [](Plugin::Kind kind) {
    RegisterRecordingHandler(Plugin(kind).api, "add", ExecuteOnGpu, RecordOnGpu);
  };
  CHECK_THROWS("did not show its FFI table", register_on(Plugin::kHost));
  register_on(Plugin::kCuda);
  CHECK(registered.at("add").platform == "CUDA");
  CHECK(registered.at("add").stages == std::vector{ExecuteOnGpu, RecordOnGpu});
  CHECK_THROWS("duplicate handler",
               RegisterRecordingHandler(fake_pjrt::MakeApi(), "add", ExecuteOnGpu, RecordOnGpu));
}

}  // namespace
}  // namespace torch_xla_triton
