#include "csrc/pjrt/watchdog.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

namespace torch_xla_triton {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kBetweenChecks{100};

struct Watchdog {
  std::atomic<bool> is_started = false;
  std::mutex mutex;
  Seconds timeout{0};
  int executions = 0;
  // When the last execution finished, or the device stopped being idle.
  Clock::time_point progress;
};

// Never destroyed: a rank may also hang while it exits.
Watchdog& watchdog = *new Watchdog;

void Watch() {
  for (;;) {
    std::this_thread::sleep_for(kBetweenChecks);
    std::lock_guard lock(watchdog.mutex);
    if (!watchdog.executions || Clock::now() - watchdog.progress < watchdog.timeout) continue;
    std::fprintf(stderr,
                 "torch_xla_triton: this rank stops, since its graph has not finished within the "
                 "process group's timeout of %g seconds. Another rank has probably failed, or has "
                 "left out a collective. If the graph is only slow, give init_process_group a "
                 "longer timeout.\n",
                 watchdog.timeout.count());
    // Exit handlers would wait for the device.
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace

void WatchExecutions(Seconds timeout) {
  std::lock_guard lock(watchdog.mutex);
  watchdog.timeout = std::max(watchdog.timeout, timeout);
  if (!watchdog.is_started.exchange(true)) std::thread(Watch).detach();
}

Watched WatchExecution() {
  if (!watchdog.is_started) return nullptr;
  std::lock_guard lock(watchdog.mutex);
  if (watchdog.executions++ == 0) watchdog.progress = Clock::now();
  return Watched(&watchdog, [](void*) {
    std::lock_guard lock(watchdog.mutex);
    --watchdog.executions;
    watchdog.progress = Clock::now();
  });
}

PJRT_Error* WatchUntilDone(const PJRT_Api& plugin, PJRT_Event* done, Watched execution) {
  if (!execution) return nullptr;
  using Pending = std::pair<const PJRT_Api&, Watched>;
  auto release = [](PJRT_Error* error, void* argument) {
    std::unique_ptr<Pending> pending(static_cast<Pending*>(argument));
    PJRT_Error_Destroy_Args destroy{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) pending->first.PJRT_Error_Destroy(&destroy);
  };
  auto* pending = new Pending(plugin, std::move(execution));
  PJRT_Event_OnReady_Args args{PJRT_Event_OnReady_Args_STRUCT_SIZE, nullptr, done, release,
                               pending};
  PJRT_Error* error = plugin.PJRT_Event_OnReady(&args);
  if (error) delete pending;
  return error;
}

}  // namespace torch_xla_triton
