#include "csrc/pjrt/adapter.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "csrc/pjrt/early_results.h"
#include "csrc/pjrt/failures.h"
#include "csrc/pjrt/peak_memory.h"
#include "csrc/pjrt/profiler.h"
#include "csrc/pjrt/shared_memory.h"
#include "csrc/pjrt/watchdog.h"

namespace torch_xla_triton {
namespace {

struct Adapter {
  const PJRT_Api* plugin = nullptr;
  std::string platform_name;
  std::string compile_options;
  ExecutableStore store;
  Rewrite rewrite;
  std::string refusal = "torch_xla_triton.init() has not been called";
  // The plugin's table is longer than the PJRT_Api of our header.
  std::vector<void*> table;
  // The plugin's threads do not exist in a forked process, and its locks may be held for ever.
  bool is_forked = false;
};

// Never destroyed: torch_xla calls the plugin while the process exits.
Adapter& adapter = *new Adapter;

thread_local ExecutionRequest* request = nullptr;
// Its address is the one error of our own. torch_xla reads an error on the thread that got it.
thread_local struct {
  PJRT_Error_Code code;
  std::string message;
} our_error;

PJRT_Error* Fail(PJRT_Error_Code code, std::string message) {
  our_error = {code, std::move(message)};
  return reinterpret_cast<PJRT_Error*>(&our_error);
}

PJRT_Error* OutOfMemory(std::string reason) {
  return Fail(PJRT_Error_Code_RESOURCE_EXHAUSTED, std::move(reason));
}

bool IsOurs(const PJRT_Error* error) { return static_cast<const void*>(error) == &our_error; }

PJRT_Error* PlatformName(PJRT_Client_PlatformName_Args* args) {
  args->platform_name = adapter.platform_name.data();
  args->platform_name_size = adapter.platform_name.size();
  return nullptr;
}

// torch_xla's options are shorter than the plugins accept. Zero is each newer field's default.
PJRT_Error* Execute(PJRT_LoadedExecutable_Execute_Args* args) {
  struct {
    PJRT_ExecuteOptions options;
    char newer_fields[256];
  } padded{};
  PJRT_ExecuteOptions* original = args->options;
  std::memcpy(&padded, original, std::min(original->struct_size, sizeof(padded)));
  padded.options.struct_size = sizeof(padded);
  Reservation reservation = request ? std::move(request->reservation) : nullptr;
  if (request && !reservation) {
    if (auto refusal = RefusalOf(*adapter.plugin, *args, request->kept))
      return OutOfMemory(*refusal);
    QuickCheck check = QuickCheckOf(*adapter.plugin, *args);
    reservation = check(request->kept);
    request->on_admission(std::move(check));
  }
  if (request) {
    padded.options.non_donatable_input_indices = request->kept.data();
    padded.options.num_non_donatable_input_indices = request->kept.size();
  }
  args->options = &padded.options;
  std::shared_ptr<Mailbox> mailbox = OpenMailbox(*args);
  // The first collective of a group already waits for the other ranks while it is queued.
  Watched watched = WatchExecution();
  PJRT_Error* error = ExecuteKeepingViews(*adapter.plugin, args);
  args->options = original;
  if (error) return error;
  NoteExecution(*adapter.plugin, *args, request ? request->starter : Starter());
  if (!args->device_complete_events) return nullptr;
  PJRT_Event* done = args->device_complete_events[0];
  error = CountUntilDone(*adapter.plugin, done);
  if (!error) error = ExpectEarlyResults(*adapter.plugin, *args, std::move(mailbox));
  return error ? error : WatchUntilDone(*adapter.plugin, done, std::move(watched));
}

PJRT_Error* Upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  if (auto refusal = RefusalOf(*adapter.plugin, *args)) return OutOfMemory(*refusal);
  return BufferFromHostBuffer(*adapter.plugin, args);
}

PJRT_Error* FailedCheck(const std::exception& bug) {
  return Fail(PJRT_Error_Code_INTERNAL, std::string("A check on the device failed. ") + bug.what());
}

// Fails if the buffer is spoiled. Every value leaves the device through one of the next two.
PJRT_Error* RefuseIfSpoiled(PJRT_Buffer* buffer) {
  try {
    auto failure = FailureOf(*adapter.plugin, buffer);
    return failure ? Fail(PJRT_Error_Code_INVALID_ARGUMENT, *failure) : nullptr;
  } catch (const std::exception& bug) {
    return FailedCheck(bug);
  }
}

PJRT_Error* Download(PJRT_Buffer_ToHostBuffer_Args* args) {
  const PJRT_Api& plugin = *adapter.plugin;
  try {
    if (DownloadEarly(plugin, *args)) return nullptr;
  } catch (const std::exception& bug) {
    return FailedCheck(bug);
  }
  // It starts first, so that it does not wait for the copy of the report.
  if (PJRT_Error* error = plugin.PJRT_Buffer_ToHostBuffer(args); error || !args->dst) return error;
  PJRT_Error* refusal = RefuseIfSpoiled(args->src);
  if (!refusal) return nullptr;
  // The caller is about to free the destination.
  PJRT_Event_Await_Args await{PJRT_Event_Await_Args_STRUCT_SIZE, nullptr, args->event};
  PJRT_Error* error = plugin.PJRT_Event_Await(&await);
  PJRT_Event_Destroy_Args destroy{PJRT_Event_Destroy_Args_STRUCT_SIZE, nullptr, args->event};
  plugin.PJRT_Event_Destroy(&destroy);
  return error ? error : refusal;
}

PJRT_Error* GiveAddress(PJRT_Buffer_UnsafePointer_Args* args) {
  ForgetEarlyResult(args->buffer);  // Its new user may write to it.
  PJRT_Error* error = UnsafePointer(*adapter.plugin, args);
  return error ? error : RefuseIfSpoiled(args->buffer);
}

PJRT_Error* Compile(PJRT_Client_Compile_Args* args) {
  PJRT_Program program = *args->program;
  // Joining serialized messages merges them.
  std::string options =
      std::string(args->compile_options, args->compile_options_size) + adapter.compile_options;
  Changes changes;
  if (std::string_view(program.format, program.format_size) == "hlo") {
    try {
      changes = adapter.rewrite({program.code, program.code_size},
                                LargestAllocation(*adapter.plugin, args->client),
                                {*adapter.plugin, adapter.store, args->client, options});
    } catch (const std::exception& failure) {
      // Some passes change results, so the original program must not run instead.
      return Fail(PJRT_Error_Code_INTERNAL,
                  std::string("torch_xla_triton could not rewrite a graph. ") + failure.what());
    }
    program.code = changes.program.data();
    program.code_size = changes.program.size();
  }
  options += changes.compile_options;
  PJRT_Client_Compile_Args adapted = *args;
  adapted.program = &program;
  adapted.compile_options = options.data();
  adapted.compile_options_size = options.size();
  PJRT_Error* error = CompileThroughStore(*adapter.plugin, adapter.store, &adapted);
  args->executable = adapted.executable;
  if (error) return error;
  if (!changes.results.empty()) {
    NoteProgram(args->executable, std::string(args->program->code, args->program->code_size),
                changes.results.size(), changes.report_length);
  }
  NoteEarlyResults(args->executable, std::move(changes.early_results));
  NoteResults(args->executable, std::move(changes.results));
  return nullptr;
}

// A fault on the device surfaces in whatever XLA does next, with no word of the kernel.
void ExplainError(PJRT_Error_Message_Args* args) {
  if (IsOurs(args->error)) {
    args->message = our_error.message.data();
    args->message_size = our_error.message.size();
    return;
  }
  adapter.plugin->PJRT_Error_Message(args);
  std::string_view message(args->message, args->message_size);
  if (message.find("Triton kernel '") != message.npos) return;
  for (const char* fault : {"ILLEGAL_ADDRESS", "illegal memory access", "MISALIGNED_ADDRESS",
                            "CUDA_ERROR_ASSERT", "LAUNCH_FAILED"}) {
    if (message.find(fault) == message.npos) continue;
    thread_local std::string explained;
    explained = std::string(message) +
                "\nA kernel faulted, and this process cannot use the GPU again. To find which, run "
                "again with CUDA_LAUNCH_BLOCKING=1.";
    args->message = explained.data();
    args->message_size = explained.size();
    return;
  }
}

const PJRT_Api* RefusingApi() {
  static const PJRT_Api api = [] {
    PJRT_Api api{};
    api.struct_size = PJRT_Api_STRUCT_SIZE;
    api.pjrt_api_version = {PJRT_Api_Version_STRUCT_SIZE, nullptr, PJRT_API_MAJOR, PJRT_API_MINOR};
    api.PJRT_Plugin_Initialize = [](PJRT_Plugin_Initialize_Args*) {
      return reinterpret_cast<PJRT_Error*>(&adapter.refusal);
    };
    api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args*) {};
    api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
      args->message = adapter.refusal.data();
      args->message_size = adapter.refusal.size();
    };
    api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
      args->code = PJRT_Error_Code_FAILED_PRECONDITION;
      return nullptr;
    };
    return api;
  }();
  return &api;
}

}  // namespace

void AdaptPlugin(const PJRT_Api& plugin, std::string platform_name, std::string compile_options,
                 ExecutableStore store, Rewrite rewrite) {
  adapter.plugin = &plugin;
  adapter.platform_name = std::move(platform_name);
  adapter.compile_options = std::move(compile_options);
  adapter.store = std::move(store);
  adapter.rewrite = std::move(rewrite);
  adapter.table.assign(std::max(plugin.struct_size, sizeof(PJRT_Api)) / sizeof(void*) + 1, nullptr);
  std::memcpy(adapter.table.data(), &plugin, plugin.struct_size);
  auto* api = reinterpret_cast<PJRT_Api*>(adapter.table.data());
  api->extension_start = WithCompatibleProfiler(plugin.extension_start);
  api->PJRT_Client_PlatformName = PlatformName;
  api->PJRT_LoadedExecutable_Execute = Execute;
  api->PJRT_Client_Compile = Compile;
  api->PJRT_Error_Message = ExplainError;
  api->PJRT_Error_Destroy = [](auto* args) {
    if (!IsOurs(args->error)) adapter.plugin->PJRT_Error_Destroy(args);
  };
  api->PJRT_Error_GetCode = [](auto* args) -> PJRT_Error* {
    args->code = our_error.code;
    return IsOurs(args->error) ? nullptr : adapter.plugin->PJRT_Error_GetCode(args);
  };
  api->PJRT_LoadedExecutable_Destroy = [](auto* args) {
    ForgetExecutable(args->executable);
    ForgetProgram(args->executable);
    NoteEarlyResults(args->executable, {});
    return adapter.plugin->PJRT_LoadedExecutable_Destroy(args);
  };
  api->PJRT_Client_BufferFromHostBuffer = Upload;
  api->PJRT_Device_MemoryStats = [](auto* args) { return MemoryStats(*adapter.plugin, args); };
  api->PJRT_Buffer_Destroy = [](auto* args) -> PJRT_Error* {
    if (adapter.is_forked) return nullptr;
    ForgetBuffer(*adapter.plugin, args->buffer);
    ForgetEarlyResult(args->buffer);
    return DestroyBuffer(*adapter.plugin, args);
  };
  api->PJRT_Buffer_UnsafePointer = GiveAddress;
  api->PJRT_Buffer_ToHostBuffer = Download;
  AcceptEarlyDownloads(plugin, *api);
}

void RequestOfThisThread(ExecutionRequest* given) { request = given; }

void LeavePluginToParent() {
  adapter.is_forked = true;
  // Before the destructors of XLA's thread pools, which would wait for their threads.
  auto end_now = [](int status, void*) {
    std::fflush(nullptr);
    std::_Exit(status);
  };
  on_exit(end_now, nullptr);
}

void RefuseToStart(std::string reason) {
  adapter.plugin = nullptr;
  adapter.refusal = std::move(reason);
}

}  // namespace torch_xla_triton

const PJRT_Api* GetPjrtApi() {
  using torch_xla_triton::adapter;
  return adapter.plugin ? reinterpret_cast<const PJRT_Api*>(adapter.table.data())
                        : torch_xla_triton::RefusingApi();
}
