#include "csrc/pjrt/early_results.h"

#include <atomic>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "csrc/pjrt/failures.h"

namespace torch_xla_triton {
namespace {

// A message has a word for each result, and then the records of the checks that those follow from.
struct Expected {
  std::shared_ptr<Mailbox> box;
  size_t word, result_count;
};

struct Shared {
  const PJRT_Api* plugin = nullptr;
  std::mutex mutex;
  std::unordered_map<PJRT_LoadedExecutable*, std::vector<int64_t>> positions;
  // Only while their executions are under way.
  std::unordered_map<PJRT_Buffer*, Expected> buffers;
  std::atomic<uint64_t> downloads = 0;
};

// Never destroyed: torch_xla frees buffers while the process exits.
Shared& shared = *new Shared;

// Our header has no way to ask the plugin for an event that has already happened.
PJRT_Event* const kDone = reinterpret_cast<PJRT_Event*>(&shared);

void EndExecution(PJRT_Error* error, void* pointer) {
  std::unique_ptr<std::shared_ptr<Mailbox>> box(static_cast<std::shared_ptr<Mailbox>*>(pointer));
  PJRT_Error_Destroy_Args destroy{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) shared.plugin->PJRT_Error_Destroy(&destroy);
  (*box)->Close();
  std::lock_guard lock(shared.mutex);
  for (auto entry = shared.buffers.begin(); entry != shared.buffers.end();)
    entry = entry->second.box == *box ? shared.buffers.erase(entry) : std::next(entry);
}

}  // namespace

void NoteEarlyResults(PJRT_LoadedExecutable* executable, std::vector<int64_t> positions) {
  std::lock_guard lock(shared.mutex);
  shared.positions.erase(executable);
  if (!positions.empty()) shared.positions.emplace(executable, std::move(positions));
}

std::shared_ptr<Mailbox> OpenMailbox(PJRT_LoadedExecutable_Execute_Args& execution) {
  std::lock_guard lock(shared.mutex);
  if (!shared.positions.count(execution.executable)) return nullptr;
  std::shared_ptr<Mailbox> box = Mailbox::Open();
  execution.options->launch_id = box->id;
  return box;
}

PJRT_Error* ExpectEarlyResults(const PJRT_Api& plugin,
                               const PJRT_LoadedExecutable_Execute_Args& execution,
                               std::shared_ptr<Mailbox> box) {
  if (!box) return nullptr;
  if (execution.num_devices == 1) {
    std::lock_guard lock(shared.mutex);
    const std::vector<int64_t>& positions = shared.positions.at(execution.executable);
    for (size_t i = 0; i < positions.size(); ++i)
      shared.buffers[execution.output_lists[0][positions[i]]] = {box, i, positions.size()};
  }
  PJRT_Event_OnReady_Args args{PJRT_Event_OnReady_Args_STRUCT_SIZE, nullptr,
                               execution.device_complete_events[0], EndExecution,
                               new std::shared_ptr<Mailbox>(std::move(box))};
  PJRT_Error* error = plugin.PJRT_Event_OnReady(&args);
  if (error) EndExecution(nullptr, args.user_arg);
  return error;
}

void ForgetEarlyResult(PJRT_Buffer* buffer) {
  std::lock_guard lock(shared.mutex);
  shared.buffers.erase(buffer);
}

bool DownloadEarly(const PJRT_Api& plugin, PJRT_Buffer_ToHostBuffer_Args& download) {
  std::unique_lock lock(shared.mutex);
  auto found = shared.buffers.find(download.src);
  if (found == shared.buffers.end() || !download.dst || download.dst_size > sizeof(int64_t))
    return false;
  const Expected expected = found->second;
  lock.unlock();
  const std::vector<int64_t> words = expected.box->Receive();
  if (words.empty() || HasFailedRecord({words.begin() + expected.result_count, words.end()}) ||
      MayFollowFromFailure(plugin, download.src)) {
    return false;
  }
  std::memcpy(download.dst, &words[expected.word], download.dst_size);
  download.event = kDone;
  ++shared.downloads;
  return true;
}

void AcceptEarlyDownloads(const PJRT_Api& plugin, PJRT_Api& api) {
  shared.plugin = &plugin;
  api.PJRT_Event_Destroy = [](auto* args) {
    return args->event == kDone ? nullptr : shared.plugin->PJRT_Event_Destroy(args);
  };
  api.PJRT_Event_Await = [](auto* args) {
    return args->event == kDone ? nullptr : shared.plugin->PJRT_Event_Await(args);
  };
  api.PJRT_Event_Error = [](auto* args) {
    return args->event == kDone ? nullptr : shared.plugin->PJRT_Event_Error(args);
  };
  api.PJRT_Event_IsReady = [](auto* args) {
    args->is_ready = true;
    return args->event == kDone ? nullptr : shared.plugin->PJRT_Event_IsReady(args);
  };
  api.PJRT_Event_OnReady = [](auto* args) -> PJRT_Error* {
    if (args->event != kDone) return shared.plugin->PJRT_Event_OnReady(args);
    args->callback(nullptr, args->user_arg);
    return nullptr;
  };
}

uint64_t EarlyDownloads() { return shared.downloads; }

}  // namespace torch_xla_triton
