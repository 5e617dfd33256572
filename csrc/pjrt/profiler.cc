#include "csrc/pjrt/profiler.h"

namespace torch_xla_triton {
namespace {

struct CollectArgs {
  size_t struct_size;
  void* profiler;
  void* buffer;
  size_t buffer_size;
};

// Each function returns an error, or null.
struct ProfilerApi {
  size_t struct_size;
  void* private_data;
  void* error_functions[3];
  void* (*create)(void*);
  void* (*destroy)(void*);
  void* (*start)(void*);
  void* (*stop)(void*);
  void* (*collect)(CollectArgs*);
};

struct ProfilerExtension {
  PJRT_Extension_Base base;
  ProfilerApi* api;
  int64_t trace_context;
};

void* DoNothing(void*) { return nullptr; }

void* CollectNothing(CollectArgs* args) {
  args->buffer_size = 0;
  return nullptr;
}

}  // namespace

PJRT_Extension_Base* WithCompatibleProfiler(PJRT_Extension_Base* extensions) {
  static ProfilerApi api;
  static ProfilerExtension extension;
  api = {0, nullptr, {}, DoNothing, DoNothing, DoNothing, DoNothing, CollectNothing};
  for (PJRT_Extension_Base* base = extensions; base; base = base->next) {
    if (base->type == PJRT_Extension_Type_Profiler) {
      api = *reinterpret_cast<ProfilerExtension*>(base)->api;
    }
  }
  api.struct_size = sizeof(api);
  extension = {{sizeof(extension), PJRT_Extension_Type_Profiler, extensions}, &api, 0};
  return &extension.base;
}

}  // namespace torch_xla_triton
