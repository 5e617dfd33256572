#include "csrc/pjrt/failures.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "csrc/pjrt/plugin.h"

namespace torch_xla_triton {
namespace {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

// A report has two numbers for each check. The first is this one unless the check has failed.
constexpr int64_t kPassed = 0;

struct Source {
  std::string program;
  size_t result_count, report_length;
};

struct Failure {
  std::string message;
  Starter starter;
  bool was_raised = false, has_spread = false;
};

struct Execution {
  std::shared_ptr<const Source> source;
  Starter starter;
  size_t argument_count;
  // Each of these three has one device's after the other's.
  std::vector<PJRT_Buffer*> arguments = {}, results = {};
  std::vector<int64_t> reports = {};
  size_t copies_under_way = 0;
  // Until the next execution. A later buffer may get the address of one of these.
  std::vector<PJRT_Buffer*> freed = {};
};

struct Journal {
  // From the oldest execution whose report has not been looked at.
  std::deque<std::shared_ptr<Execution>> unsettled;
  // As of just before that execution.
  std::unordered_map<PJRT_Buffer*, std::shared_ptr<Failure>> spoiled;
  uint64_t settled_count = 0;
};

struct Shared {
  std::mutex mutex;
  std::condition_variable report_arrived;
  Explain explain;
  std::unordered_map<PJRT_LoadedExecutable*, std::shared_ptr<const Source>> sources;
  // One for each device, so that a read waits for no other device. Under SPMD, they share one.
  std::map<PJRT_Device*, Journal> journals;
  bool is_spmd = false;
};

// Never destroyed: torch_xla frees buffers while the process exits.
Shared& shared = *new Shared;

// Work that was traced before an error was raised often fails too, when the next sync runs it. Only
// a read of its results raises that.
thread_local Clock::time_point quiet_until;

Journal& JournalOf(const PJRT_Api& plugin, PJRT_Buffer* buffer) {
  PJRT_Buffer_Device_Args args{PJRT_Buffer_Device_Args_STRUCT_SIZE, nullptr, buffer, nullptr};
  if (!shared.is_spmd) CheckPjrt(plugin, plugin.PJRT_Buffer_Device(&args));
  return shared.journals[args.device];
}

// By the position of the argument.
std::unordered_map<int64_t, std::shared_ptr<Failure>> SpoiledArguments(const Journal& journal,
                                                                       const Execution& execution) {
  std::unordered_map<int64_t, std::shared_ptr<Failure>> found;
  for (size_t i = 0; i < execution.arguments.size() && !journal.spoiled.empty(); ++i) {
    if (auto entry = journal.spoiled.find(execution.arguments[i]); entry != journal.spoiled.end())
      found.emplace(i % execution.argument_count, entry->second);
  }
  return found;
}

// One report with the failures of all devices. Empty if there are none.
std::vector<int64_t> FailedReport(const Execution& execution) {
  std::vector<int64_t> report;
  const size_t length = execution.source->report_length;
  for (size_t i = 0; i < execution.reports.size(); i += 2) {
    if (execution.reports[i] == kPassed) continue;
    report.resize(length, kPassed);
    std::copy_n(&execution.reports[i], 2, &report[i % length]);
  }
  return report;
}

void DropOldest(Journal& journal) {
  for (PJRT_Buffer* buffer : journal.unsettled.front()->freed) journal.spoiled.erase(buffer);
  journal.unsettled.pop_front();
  ++journal.settled_count;
}

void DropThoseThatPassed(Journal& journal) {
  while (!journal.unsettled.empty()) {
    const Execution& oldest = *journal.unsettled.front();
    if (oldest.copies_under_way || HasFailedRecord(oldest.reports)) return;
    if (!SpoiledArguments(journal, oldest).empty()) return;
    DropOldest(journal);
  }
}

void SpoilResultsOfOldest(Journal& journal, Lock& lock) {
  const std::shared_ptr<Execution> execution = journal.unsettled.front();
  const auto failures = SpoiledArguments(journal, *execution);
  std::vector<int64_t> positions;
  for (const auto& entry : failures) positions.push_back(entry.first);
  std::sort(positions.begin(), positions.end());
  lock.unlock();
  auto causes = shared.explain(execution->source->program, FailedReport(*execution), positions);
  lock.lock();
  if (journal.unsettled.empty() || journal.unsettled.front() != execution) return;

  std::unordered_map<std::string, std::shared_ptr<Failure>> own;
  for (const auto& [result, cause] : causes) {
    std::shared_ptr<Failure> failure;
    if (auto* message = std::get_if<std::string>(&cause)) {
      auto made = std::make_shared<Failure>(Failure{*message, execution->starter});
      failure = own.emplace(*message, made).first->second;
    } else {
      failure = failures.at(std::get<int64_t>(cause));
      failure->has_spread = true;
    }
    for (size_t i = result; i < execution->results.size(); i += execution->source->result_count)
      journal.spoiled[execution->results[i]] = failure;
  }
  DropOldest(journal);
}

// Looks at the reports that have arrived, and waits for those up to the newest that `is_needed`.
template <typename IsNeeded>
void Settle(Journal& journal, Lock& lock, IsNeeded is_needed) {
  auto newest = std::find_if(journal.unsettled.rbegin(), journal.unsettled.rend(), is_needed);
  const uint64_t needed = journal.settled_count + (journal.unsettled.rend() - newest);
  for (DropThoseThatPassed(journal); !journal.unsettled.empty(); DropThoseThatPassed(journal)) {
    const std::shared_ptr<Execution> oldest = journal.unsettled.front();
    if (!oldest->copies_under_way) {
      SpoilResultsOfOldest(journal, lock);
    } else if (journal.settled_count < needed) {
      shared.report_arrived.wait(lock, [&] { return !oldest->copies_under_way; });
    } else {
      return;
    }
  }
}

std::string Raise(Failure& failure) {
  failure.was_raised = true;
  quiet_until = Clock::time_point::max();
  return failure.message;
}

struct Copy {
  const PJRT_Api& plugin;
  std::shared_ptr<Execution> execution;
  int64_t* report;
  PJRT_Event* done = nullptr;
};

// If the graph itself has failed, its results say so.
void EndCopy(PJRT_Error* error, void* pointer) {
  std::unique_ptr<Copy> copy(static_cast<Copy*>(pointer));
  PJRT_Error_Destroy_Args destroy_error{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) copy->plugin.PJRT_Error_Destroy(&destroy_error);
  PJRT_Event_Destroy_Args destroy{PJRT_Event_Destroy_Args_STRUCT_SIZE, nullptr, copy->done};
  if (copy->done) copy->plugin.PJRT_Event_Destroy(&destroy);
  std::lock_guard lock(shared.mutex);
  if (error) std::fill_n(copy->report, copy->execution->source->report_length, kPassed);
  --copy->execution->copies_under_way;
  shared.report_arrived.notify_all();
}

void StartCopy(const PJRT_Api& plugin, const std::shared_ptr<Execution>& execution, size_t device) {
  const Source& source = *execution->source;
  auto* copy = new Copy{plugin, execution, &execution->reports[device * source.report_length]};
  PJRT_Buffer_ToHostBuffer_Args args{};
  args.struct_size = PJRT_Buffer_ToHostBuffer_Args_STRUCT_SIZE;
  args.src = execution->results[(device + 1) * source.result_count - 1];
  args.dst = copy->report;
  args.dst_size = source.report_length * sizeof(int64_t);
  if (PJRT_Error* error = plugin.PJRT_Buffer_ToHostBuffer(&args)) return EndCopy(error, copy);
  copy->done = args.event;
  PJRT_Event_OnReady_Args on_ready{PJRT_Event_OnReady_Args_STRUCT_SIZE, nullptr, args.event,
                                   EndCopy, copy};
  if (PJRT_Error* error = plugin.PJRT_Event_OnReady(&on_ready)) EndCopy(error, copy);
}

}  // namespace

void ExplainFailuresWith(Explain explain) { shared.explain = std::move(explain); }

void NoteProgram(PJRT_LoadedExecutable* executable, std::string program, size_t result_count,
                 size_t report_length) {
  auto source = std::make_shared<Source>(Source{std::move(program), result_count, report_length});
  std::lock_guard lock(shared.mutex);
  shared.sources[executable] = std::move(source);
}

void ForgetProgram(PJRT_LoadedExecutable* executable) {
  std::lock_guard lock(shared.mutex);
  shared.sources.erase(executable);
}

void NoteExecution(const PJRT_Api& plugin, const PJRT_LoadedExecutable_Execute_Args& args,
                   Starter starter) {
  Lock lock(shared.mutex);
  auto found = shared.sources.find(args.executable);
  if (found == shared.sources.end()) return;
  shared.is_spmd = !args.execute_device;
  Journal& journal = shared.journals[args.execute_device];
  DropThoseThatPassed(journal);
  const Source& source = *found->second;
  if (!source.report_length && journal.unsettled.empty() && journal.spoiled.empty()) return;

  auto execution = std::make_shared<Execution>(Execution{found->second, starter, args.num_args});
  for (size_t device = 0; device < args.num_devices; ++device) {
    PJRT_Buffer *const *arguments = args.argument_lists[device],
                       **results = args.output_lists[device];
    execution->arguments.insert(execution->arguments.end(), arguments, arguments + args.num_args);
    execution->results.insert(execution->results.end(), results, results + source.result_count);
  }
  execution->reports.resize(args.num_devices * source.report_length, kPassed);
  const size_t copies = execution->copies_under_way = source.report_length ? args.num_devices : 0;
  journal.unsettled.push_back(execution);
  lock.unlock();
  for (size_t device = 0; device < copies; ++device) StartCopy(plugin, execution, device);
}

void ForgetBuffer(const PJRT_Api& plugin, PJRT_Buffer* buffer) {
  if (!buffer) return;
  std::lock_guard lock(shared.mutex);
  Journal& journal = JournalOf(plugin, buffer);
  if (journal.unsettled.empty()) {
    journal.spoiled.erase(buffer);
  } else {
    journal.unsettled.back()->freed.push_back(buffer);
  }
}

std::optional<std::string> FailureOf(const PJRT_Api& plugin, PJRT_Buffer* buffer) {
  auto is_in = [&](const auto& all) {
    return std::find(all.begin(), all.end(), buffer) != all.end();
  };
  Lock lock(shared.mutex);
  Journal& journal = JournalOf(plugin, buffer);
  Settle(journal, lock, [&](const auto& execution) {
    return is_in(execution->results) && !is_in(execution->freed);
  });
  auto found = journal.spoiled.find(buffer);
  if (found == journal.spoiled.end()) return std::nullopt;
  // The entry may be that of an earlier buffer with this address.
  for (const auto& execution : journal.unsettled) {
    if (is_in(execution->freed)) return std::nullopt;
  }
  return Raise(*found->second);
}

bool MayFollowFromFailure(const PJRT_Api& plugin, PJRT_Buffer* buffer) {
  Lock lock(shared.mutex);
  Journal& journal = JournalOf(plugin, buffer);
  auto own = std::find_if(journal.unsettled.rbegin(), journal.unsettled.rend(), [&](auto& each) {
    return std::find(each->results.begin(), each->results.end(), buffer) != each->results.end();
  });
  if (own != journal.unsettled.rend() && ++own != journal.unsettled.rend())
    Settle(journal, lock, [previous = *own](const auto& each) { return each == previous; });
  return !journal.spoiled.empty();
}

bool HasFailedRecord(const std::vector<int64_t>& records) {
  for (size_t i = 0; i < records.size(); i += 2) {
    if (records[i] != kPassed) return true;
  }
  return false;
}

std::optional<std::string> TakeFailure(bool waits) {
  auto is_own = [](const Starter& starter) { return starter.thread == std::this_thread::get_id(); };
  Lock lock(shared.mutex);
  for (auto& [device, journal] : shared.journals)
    Settle(journal, lock, [&](const auto& each) { return waits && is_own(each->starter); });
  quiet_until = std::min(quiet_until, Clock::now());
  Failure* first = nullptr;
  for (const auto& [device, journal] : shared.journals) {
    for (const auto& [buffer, failure] : journal.spoiled) {
      const Starter& starter = failure->starter;
      if (failure->was_raised || !is_own(starter) || starter.time <= quiet_until) continue;
      if ((waits || failure->has_spread) && (!first || starter.time < first->starter.time))
        first = failure.get();
    }
  }
  return first ? std::optional(Raise(*first)) : std::nullopt;
}

}  // namespace torch_xla_triton
