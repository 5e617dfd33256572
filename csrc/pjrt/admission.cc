#include "csrc/pjrt/admission.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "csrc/pjrt/plugin.h"

namespace torch_xla_triton {
namespace {

using Sizes = std::vector<int64_t>;

// XLA's allocator rounds each size up to the first, and may add up to the second rather than split
// a free block.
constexpr int64_t kAlignment = 256, kMaxPadding = 128 << 20;
// Asking about a smaller upload would take a noticeable part of its time.
constexpr int64_t kSmallUpload = 1 << 20;
constexpr std::chrono::milliseconds kLongestSpin{2};

struct Room {
  int64_t limit, free;
  // The largest free block that the allocator has, and what it may still ask the driver for.
  int64_t block, growth;

  int64_t Largest() const { return std::max(block, growth); }
};

struct Program {
  std::vector<ProgramResult> results;
  // XLA's one buffer for all intermediate values. Unknown until the first execution.
  std::optional<int64_t> temporary;
  // By device, the last buffers that were found to fit, and the room that there was for them.
  std::map<PJRT_Device*, std::pair<Sizes, Room>> rehearsed;
};

struct Programs {
  std::mutex mutex;
  std::map<PJRT_LoadedExecutable*, Program> known;
  std::atomic<PJRT_Client*> client = nullptr;
  std::atomic<int> running = 0;
  // The executions that have been admitted but not queued, and the bytes that they leave over.
  std::atomic<int> reservations = 0;
  std::atomic<int64_t> spare = 0;
};

// Never destroyed: torch_xla calls the plugin while the process exits.
Programs& programs = *new Programs;

// Newer plugins insist on fields that follow those of our header.
template <typename Args>
struct Padded {
  Padded() { args.struct_size = sizeof(Padded); }
  Args args{};
  char newer_fields[128]{};
};

bool Succeeded(const PJRT_Api& plugin, PJRT_Error* error) {
  PJRT_Error_Destroy_Args destroy{PJRT_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) plugin.PJRT_Error_Destroy(&destroy);
  return !error;
}

Room RoomOf(const PJRT_Api& plugin, PJRT_Device* device) {
  Padded<PJRT_Device_MemoryStats_Args> padded;
  PJRT_Device_MemoryStats_Args& stats = padded.args;
  stats.device = device;
  if (!Succeeded(plugin, plugin.PJRT_Device_MemoryStats(&stats)) || !stats.bytes_limit_is_set) {
    // The host back end keeps no count, so only what could never fit is refused.
    struct sysinfo host;
    sysinfo(&host);
    int64_t total = (host.totalram + host.totalswap) * host.mem_unit;
    return {total, total, total, 0};
  }
  int64_t free = stats.bytes_limit - stats.bytes_in_use;
  // CUDA's own allocator has no pool of blocks.
  if (!stats.pool_bytes_is_set) return {stats.bytes_limit, free, free, 0};
  return {stats.bytes_limit, free, stats.largest_free_block_bytes,
          stats.bytes_limit - stats.pool_bytes};
}

// Gives up after `patience`.
template <typename Condition>
void WaitUntil(std::chrono::seconds patience, Condition condition) {
  auto end = std::chrono::steady_clock::now() + patience;
  while (!condition() && std::chrono::steady_clock::now() < end)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void WaitForRunningPrograms() {
  WaitUntil(std::chrono::seconds(60),
            [] { return programs.reservations == 0 && programs.running == 0; });
}

// Allocates and frees the buffers. Only that shows whether they fit in scattered blocks, and
// whether the driver has the memory that the allocator may ask for.
bool Rehearse(const PJRT_Api& plugin, PJRT_Device* device, const Sizes& sizes) {
  int64_t free = RoomOf(plugin, device).free;
  std::vector<PJRT_Buffer*> buffers;
  for (const int64_t& size : sizes) {
    PJRT_Client_CreateUninitializedBuffer_Args args{};
    args.struct_size = PJRT_Client_CreateUninitializedBuffer_Args_STRUCT_SIZE;
    args.client = programs.client;
    args.device = device;
    args.shape_dims = &size;
    args.shape_num_dims = 1;
    args.shape_element_type = PJRT_Buffer_Type_U8;
    if (size > RoomOf(plugin, device).Largest() ||
        !Succeeded(plugin, plugin.PJRT_Client_CreateUninitializedBuffer(&args))) {
      break;
    }
    buffers.push_back(args.buffer);
  }
  for (PJRT_Buffer* buffer : buffers) {
    PJRT_Buffer_Destroy_Args args{PJRT_Buffer_Destroy_Args_STRUCT_SIZE, nullptr, buffer};
    Succeeded(plugin, plugin.PJRT_Buffer_Destroy(&args));
  }
  // XLA may free a buffer on another thread.
  WaitUntil(std::chrono::seconds(1), [&] { return RoomOf(plugin, device).free >= free; });
  return buffers.size() == sizes.size();
}

int64_t Total(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
}

bool FitsInOneBlock(const Sizes& sizes, const Room& room) {
  int64_t total = Total(sizes) + kAlignment * sizes.size();
  return total + std::min(total - sizes.back(), kMaxPadding) <= room.block;
}

// It allows a little less room, since a loop that keeps its losses takes a few bytes in each step.
bool IsAsRoomy(const Room& room, const Room& earlier, const Sizes& sizes) {
  constexpr int64_t kDrift = 256 << 10;
  return room.free + kDrift >= earlier.free && room.block + kDrift >= earlier.block &&
         room.block >= std::max(sizes.front(), sizes.back());
}

std::string Readable(int64_t bytes) {
  bool is_large = bytes >= 1 << 30;
  char text[48];
  std::snprintf(text, sizeof(text), "%.2f %s", double(bytes) / (is_large ? 1 << 30 : 1 << 20),
                is_large ? "GiB" : "MiB");
  return text;
}

std::optional<std::string> Refusal(const PJRT_Api& plugin, PJRT_Device* device, const Sizes& sizes,
                                   const std::string& subject) {
  int64_t total = Total(sizes), largest = *std::max_element(sizes.begin(), sizes.end());
  WaitForRunningPrograms();
  Room room = RoomOf(plugin, device);
  if (total <= room.free && (FitsInOneBlock(sizes, room) || Rehearse(plugin, device, sizes)))
    return std::nullopt;
  std::string reason = "XLA out of memory. " + subject + " needs " + Readable(total) + ", and " +
                       Readable(room.free) + " of XLA's " + Readable(room.limit) + " is free.";
  if (total > room.free) return reason;
  if (largest <= room.Largest() && room.growth)
    return reason + " But that is scattered, or other users of the GPU have taken it.";
  return reason + " But its largest buffer is " + Readable(largest) +
         ", and the largest free block " + Readable(room.Largest()) + ".";
}

// Under SPMD, the program gives the sizes of whole results, and each device holds a share.
void AskForSizes(const PJRT_Api& plugin, PJRT_LoadedExecutable* loaded, Program& program) {
  PJRT_LoadedExecutable_GetExecutable_Args get{PJRT_LoadedExecutable_GetExecutable_Args_STRUCT_SIZE,
                                               nullptr, loaded, nullptr};
  program.temporary = 0;
  if (!Succeeded(plugin, plugin.PJRT_LoadedExecutable_GetExecutable(&get))) return;
  Padded<PJRT_Executable_GetCompiledMemoryStats_Args> padded;
  padded.args.executable = get.executable;
  if (Succeeded(plugin, plugin.PJRT_Executable_GetCompiledMemoryStats(&padded.args))) {
    program.temporary = padded.args.temp_size_in_bytes;
    double whole = 0, held = padded.args.output_size_in_bytes;
    for (const ProgramResult& result : program.results) whole += result.bytes;
    if (held < whole) {
      for (ProgramResult& result : program.results) result.bytes *= held / whole;
    }
  }
  PJRT_Executable_Destroy_Args destroy{PJRT_Executable_Destroy_Args_STRUCT_SIZE, nullptr,
                                       get.executable};
  Succeeded(plugin, plugin.PJRT_Executable_Destroy(&destroy));
}

std::vector<PJRT_Device*> DevicesOf(const PJRT_Api& plugin,
                                    const PJRT_LoadedExecutable_Execute_Args& execution) {
  if (execution.execute_device) return {execution.execute_device};
  Padded<PJRT_LoadedExecutable_AddressableDevices_Args> padded;
  padded.args.executable = execution.executable;
  if (!Succeeded(plugin, plugin.PJRT_LoadedExecutable_AddressableDevices(&padded.args))) return {};
  PJRT_Device* const* first = padded.args.addressable_devices;
  return {first, first + padded.args.num_addressable_devices};
}

// What an execution allocates, in the order in which XLA does.
Sizes SizesOf(const Program& program, const std::vector<int64_t>& kept) {
  Sizes sizes;
  for (const ProgramResult& result : program.results) {
    if (result.donor < 0 || std::binary_search(kept.begin(), kept.end(), result.donor))
      sizes.push_back(result.bytes);
  }
  sizes.push_back(program.temporary.value());
  return sizes;
}

// A rehearsal waits for the device, so a loop relies on an earlier one where it can.
bool FitsWithoutRehearsal(const Program& program, PJRT_Device* device, const Room& room,
                          const Sizes& sizes) {
  if (FitsInOneBlock(sizes, room)) return true;
  auto earlier = program.rehearsed.find(device);
  return earlier != program.rehearsed.end() && earlier->second.first == sizes &&
         IsAsRoomy(room, earlier->second.second, sizes);
}

Reservation Reserve(int64_t spare) {
  programs.spare = programs.reservations ? std::min(spare, programs.spare.load()) : spare;
  ++programs.reservations;
  return Reservation(&programs, [](void*) { --programs.reservations; });
}

}  // namespace

void NoteResults(PJRT_LoadedExecutable* executable, std::vector<ProgramResult> results) {
  std::sort(results.begin(), results.end(), [](auto a, auto b) { return a.bytes > b.bytes; });
  std::lock_guard lock(programs.mutex);
  programs.known[executable] = {std::move(results), std::nullopt, {}};
}

void ForgetExecutable(PJRT_LoadedExecutable* executable) {
  std::lock_guard lock(programs.mutex);
  programs.known.erase(executable);
}

std::optional<std::string> RefusalOf(const PJRT_Api& plugin,
                                     const PJRT_LoadedExecutable_Execute_Args& execution,
                                     const std::vector<int64_t>& kept) {
  std::lock_guard lock(programs.mutex);
  Program& program = programs.known[execution.executable];
  if (!program.temporary) AskForSizes(plugin, execution.executable, program);
  Sizes sizes = SizesOf(program, kept);
  for (PJRT_Device* device : DevicesOf(plugin, execution)) {
    if (FitsWithoutRehearsal(program, device, RoomOf(plugin, device), sizes)) continue;
    if (auto refusal = Refusal(plugin, device, sizes, "A graph")) return refusal;
    program.rehearsed[device] = {sizes, RoomOf(plugin, device)};
  }
  return std::nullopt;
}

std::optional<std::string> RefusalOf(const PJRT_Api& plugin,
                                     const PJRT_Client_BufferFromHostBuffer_Args& upload) {
  int64_t bytes = 0;
  for (size_t i = 0; i < upload.num_byte_strides; ++i)
    bytes = std::max(bytes, upload.dims[i] * upload.byte_strides[i]);
  if (bytes < kSmallUpload) return std::nullopt;
  PJRT_Memory_AddressableByDevices_Args users{PJRT_Memory_AddressableByDevices_Args_STRUCT_SIZE,
                                              nullptr, upload.memory, &upload.device, 1};
  if (upload.memory) CheckPjrt(plugin, plugin.PJRT_Memory_AddressableByDevices(&users));
  // It must not take the memory of a graph that is about to start.
  if (programs.reservations && (programs.spare -= bytes) < 0)
    WaitUntil(std::chrono::seconds(60), [] { return programs.reservations == 0; });
  // An upload that fails donates nothing, so it needs no rehearsal.
  if (bytes <= RoomOf(plugin, users.devices[0]).Largest()) return std::nullopt;
  programs.client = upload.client;
  return Refusal(plugin, users.devices[0], {bytes}, "A tensor");
}

QuickCheck QuickCheckOf(const PJRT_Api& plugin,
                        const PJRT_LoadedExecutable_Execute_Args& execution) {
  return [&plugin, executable = execution.executable,
          devices = DevicesOf(plugin, execution)](const std::vector<int64_t>& kept) -> Reservation {
    // Another device's rehearsal may hold the lock for long.
    std::unique_lock lock(programs.mutex, std::try_to_lock);
    if (!lock) return nullptr;
    const Program& program = programs.known.at(executable);
    Sizes sizes = SizesOf(program, kept);
    int64_t largest = INT64_MAX;
    for (PJRT_Device* device : devices) {
      Room room = RoomOf(plugin, device);
      if (!FitsWithoutRehearsal(program, device, room, sizes)) return nullptr;
      largest = std::min(largest, room.Largest());
    }
    return Reserve(largest - Total(sizes));
  };
}

PJRT_Error* CountUntilDone(const PJRT_Api& plugin, PJRT_Event* done) {
  auto count_down = [](PJRT_Error* error, void* api) {
    Succeeded(*static_cast<const PJRT_Api*>(api), error);
    --programs.running;
  };
  ++programs.running;
  PJRT_Event_OnReady_Args args{PJRT_Event_OnReady_Args_STRUCT_SIZE, nullptr, done, count_down,
                               const_cast<PJRT_Api*>(&plugin)};
  return plugin.PJRT_Event_OnReady(&args);
}

void SpinWhileRunning() {
  auto end = std::chrono::steady_clock::now() + kLongestSpin;
  while ((programs.reservations || programs.running) && std::chrono::steady_clock::now() < end)
    __builtin_ia32_pause();
}

int64_t LargestAllocation(const PJRT_Api& plugin, PJRT_Client* client) {
  programs.client = client;
  PJRT_Client_AddressableDevices_Args args{PJRT_Client_AddressableDevices_Args_STRUCT_SIZE, nullptr,
                                           client, nullptr, 0};
  CheckPjrt(plugin, plugin.PJRT_Client_AddressableDevices(&args));
  int64_t least = INT64_MAX;
  for (size_t i = 0; i < args.num_addressable_devices; ++i)
    least = std::min(least, RoomOf(plugin, args.addressable_devices[i]).Largest());
  return least;
}

}  // namespace torch_xla_triton
