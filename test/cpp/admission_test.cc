#include "csrc/pjrt/admission.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "csrc/pjrt/adapter.h"
#include "csrc/pjrt/plugin.h"
#include "test/cpp/fake_pjrt.h"
#include "test/cpp/testing.h"

struct PJRT_Buffer {
  int64_t* block;
  int64_t bytes;
};

namespace torch_xla_triton {
namespace {

constexpr int64_t kGiB = 1 << 30, kLimit = 32 * kGiB;

// The allocator's free blocks. The rest of its pool is in use.
std::vector<int64_t> blocks;
int64_t temporary;
int allocations, executions;
std::vector<int64_t> not_donated;
char handle;
// The one that the last admission gave.
QuickCheck quick_check;

PJRT_Api MakePlugin() {
  PJRT_Api api = fake_pjrt::MakeApi();
  api.PJRT_Device_MemoryStats = [](auto* args) -> PJRT_Error* {
    args->bytes_limit = args->pool_bytes = kLimit;
    args->bytes_limit_is_set = args->pool_bytes_is_set = true;
    args->bytes_in_use = kLimit - std::accumulate(blocks.begin(), blocks.end(), int64_t{0});
    args->largest_free_block_bytes = *std::max_element(blocks.begin(), blocks.end());
    return nullptr;
  };
  api.PJRT_Client_CreateUninitializedBuffer = [](auto* args) -> PJRT_Error* {
    int64_t bytes = args->shape_dims[0], *best = nullptr;
    for (int64_t& block : blocks) {
      if (block >= bytes && (!best || block < *best)) best = &block;
    }
    CHECK(best);  // The real one would wait ten seconds.
    *best -= bytes;
    ++allocations;
    args->buffer = new PJRT_Buffer{best, bytes};
    return nullptr;
  };
  api.PJRT_Buffer_Destroy = [](auto* args) -> PJRT_Error* {
    *args->buffer->block += args->buffer->bytes;
    delete args->buffer;
    return nullptr;
  };
  api.PJRT_LoadedExecutable_GetExecutable = [](auto*) -> PJRT_Error* { return nullptr; };
  api.PJRT_Executable_Destroy = [](auto*) -> PJRT_Error* { return nullptr; };
  api.PJRT_Executable_GetCompiledMemoryStats = [](auto* args) -> PJRT_Error* {
    args->temp_size_in_bytes = temporary;
    args->output_size_in_bytes = kLimit;
    return nullptr;
  };
  api.PJRT_LoadedExecutable_Execute = [](auto* args) -> PJRT_Error* {
    const int64_t* indices = args->options->non_donatable_input_indices;
    not_donated.assign(indices, indices + args->options->num_non_donatable_input_indices);
    ++executions;
    return nullptr;
  };
  return api;
}

const PJRT_Api plugin = MakePlugin();
auto* const program = reinterpret_cast<PJRT_LoadedExecutable*>(&handle);

void Prepare(std::vector<int64_t> free_blocks, int64_t temporary_bytes,
             std::vector<ProgramResult> results) {
  AdaptPlugin(plugin, "gpu", "", {}, {});
  blocks = std::move(free_blocks);
  temporary = temporary_bytes;
  allocations = executions = 0;
  NoteResults(program, std::move(results));
}

// Gives whether it was checked and admitted.
bool Execute(std::vector<int64_t> kept = {}, Reservation reservation = nullptr) {
  bool is_admitted = false;
  auto on_admission = [&](QuickCheck check) {
    is_admitted = true;
    quick_check = std::move(check);
  };
  ExecutionRequest request{{}, std::move(kept), on_admission, std::move(reservation)};
  PJRT_ExecuteOptions options{};
  options.struct_size = sizeof(options);
  PJRT_LoadedExecutable_Execute_Args args{};
  args.executable = program;
  args.options = &options;
  args.execute_device = reinterpret_cast<PJRT_Device*>(&handle);
  RequestOfThisThread(&request);
  PJRT_Error* error = GetPjrtApi()->PJRT_LoadedExecutable_Execute(&args);
  RequestOfThisThread(nullptr);
  CheckPjrt(*GetPjrtApi(), error);
  return is_admitted;
}

void UploadTwoGiB() {
  int64_t dims[] = {1 << 20, 1 << 9}, strides[] = {1 << 11, 4};
  PJRT_Client_BufferFromHostBuffer_Args args{};
  args.dims = dims;
  args.byte_strides = strides;
  args.num_dims = args.num_byte_strides = 2;
  CheckPjrt(*GetPjrtApi(), GetPjrtApi()->PJRT_Client_BufferFromHostBuffer(&args));
}

TEST(AdmitsWhatFitsInOneBlockWithoutARehearsal) {
  Prepare({10 * kGiB}, 6 * kGiB, {{2 * kGiB, -1}, {20 * kGiB, 0}});
  CHECK(Execute({1}) && executions == 1 && allocations == 0);
  CHECK(not_donated == std::vector<int64_t>{1});
}

TEST(RefusesWithTheSizesBeforeAnythingRuns) {
  Prepare({10 * kGiB, 4 * kGiB}, 30 * kGiB, {{kGiB, -1}});
  CHECK_THROWS("needs 31.00 GiB, and 14.00 GiB of XLA's 32.00 GiB is free", Execute());
  CHECK(executions == 0 && allocations == 0);
}

TEST(CountsTheCopyOfADonorThatIsKept) {
  Prepare({10 * kGiB}, 6 * kGiB, {{5 * kGiB, 3}});
  CHECK(Execute());
  CHECK_THROWS("needs 11.00 GiB", Execute({3}));
}

TEST(RehearsesOnceInScatteredBlocks) {
  Prepare({7 * kGiB, 3 * kGiB}, 6 * kGiB, {{2 * kGiB, -1}});
  CHECK(Execute() && Execute() && allocations == 2);
  CHECK(blocks == (std::vector<int64_t>{7 * kGiB, 3 * kGiB}));
  blocks[1] -= 256;
  CHECK(Execute() && allocations == 2);
  blocks[1] -= kGiB / 2;
  CHECK(Execute() && allocations == 4);
}

TEST(RehearsesOnceWithACopy) {
  Prepare({7 * kGiB, 3 * kGiB}, 6 * kGiB, {{2 * kGiB, 0}, {2 * kGiB, 1}});
  CHECK(Execute({0}) && Execute({0}) && allocations == 2);
  CHECK_THROWS("needs 10.00 GiB", Execute({0, 1}));
}

TEST(AdmitsQuicklyOnlyWhatStillFits) {
  Prepare({10 * kGiB}, 6 * kGiB, {{5 * kGiB, 3}});
  CHECK(Execute());
  CHECK(!quick_check({3}));
  CHECK(!Execute({1}, quick_check({1})) && executions == 2);
  CHECK(not_donated == std::vector<int64_t>{1});
  blocks[0] = 5 * kGiB;
  CHECK(!quick_check({}));
}

TEST(AnUploadLeavesRoomForAnAdmittedGraph) {
  Prepare({10 * kGiB}, 9 * kGiB, {});
  CHECK(Execute());
  // The graph takes its memory only after the upload has had time to take it first.
  std::thread starting([reservation = quick_check({})]() mutable {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    blocks[0] = kGiB;
    reservation.reset();
  });
  CHECK_THROWS("A tensor needs 2.00 GiB", UploadTwoGiB());
  starting.join();
}

TEST(RefusesWhenAResultTakesTheOnlyLargeBlock) {
  Prepare({7 * kGiB, 3 * kGiB, 3 * kGiB}, 6 * kGiB, {{4 * kGiB, -1}});
  CHECK_THROWS("largest free block 7.00 GiB", Execute());
  CHECK(executions == 0 && blocks[0] == 7 * kGiB);
}

TEST(RefusesAnUploadThatDoesNotFit) {
  Prepare({kGiB}, 0, {});
  CHECK_THROWS("A tensor needs 2.00 GiB", UploadTwoGiB());
}

}  // namespace
}  // namespace torch_xla_triton
