#include "csrc/cuda/kernel.h"
#include "csrc/ffi/gpu_batch_handler.h"
#include "csrc/ffi/host_handler.h"
#include "test/cpp/fake_cuda.h"
#include "test/cpp/fake_ffi.h"
#include "test/cpp/testing.h"

namespace torch_xla_triton {
namespace {

using fake_cuda::Dim3;
using fake_cuda::Fail;
using fake_cuda::kClusterDimensions;
using fake_ffi::Bytes;
using fake_ffi::BytesOf;
using fake_ffi::Call;
using fake_ffi::Nested;
using fake_ffi::Words;

fake_ffi::Attribute CallOf(const std::string& name, int64_t programs) {
  return Nested({{"name", name},
                 {"digest", name},
                 {"grid", Words{programs, 1, 1}},
                 {"parameters", Words{kPointer, 0, 0, kPointer, 1, 4}}});
}

// Operand 0 goes through results 1 and 2, and back to 1. Each has a key that no other case uses.
Call Batch() {
  static int count = 0;
  fake_cuda::Reset();
  cuda::LoadKernel("plain", {"plain", "8 8", {8, 8}, 64, 512, {1, 1, 1}, false}, {0, 1});
  cuda::LoadKernel("paired", {"paired", "8 8", {8, 8}, 32, 0, {2, 1, 1}, false}, {0, 1});
  return {{Bytes(16)},
          {Bytes(16), Bytes(16)},
          {{"key", std::to_string(++count)},
           {"calls", Nested({{"0", CallOf("plain", 3)}, {"1", CallOf("paired", 5)}})},
           {"steps", Words{0, 1, 1, 0, 1, 1, 1, 1, 1, 2, 0, 1, 1, 2, 1}},
           {"aliases", Words{}}},
          {fake_cuda::StreamOn(0)}};
}

void CheckRuns(Call& call) {
  auto& launches = fake_cuda::GetHistory().launches;
  launches.clear();
  CHECK(call.Run(ExecuteBatchOnGpu) == "" && launches.size() == 3);
  Bytes* path[] = {&call.operands[0], &call.results[0], &call.results[1], &call.results[0]};
  for (int i = 0; i < 3; ++i) {
    CHECK(launches[i].parameters ==
          std::vector{BytesOf(path[i]->data()), BytesOf(path[i + 1]->data() + 4)});
    CHECK(launches[i].stream == call.context.stream);
  }
  CHECK(!fake_cuda::HasCurrentContext());
}

void Move(Bytes& buffer) { buffer = Bytes(buffer.size()); }

TEST(LaunchesEachKernelInOrderWithItsOwnConfiguration) {
  Call call = Batch();
  CheckRuns(call);
  const auto& launches = fake_cuda::GetHistory().launches;
  CHECK(launches[0].function.symbol == "plain" && launches[0].grid == Dim3{3, 1, 1});
  CHECK(launches[0].block == Dim3{64, 1, 1} && launches[0].shared_bytes == 512);
  CHECK(launches[1].function.symbol == "paired" && launches[1].grid == Dim3{10, 1, 1});
  CHECK(launches[1].attributes.at(kClusterDimensions) == Dim3{2, 1, 1});
  CHECK(fake_ffi::TraitsOf(ExecuteBatchOnGpu) == 0);
}

TEST(UpdatesOnlyTheLaunchesWhoseBuffersMoved) {
  Call call = Batch();
  const fake_cuda::History& history = fake_cuda::GetHistory();
  CheckRuns(call);
  CheckRuns(call);
  CHECK(history.node_updates == 0);
  Move(call.operands[0]);
  CheckRuns(call);
  CHECK(history.node_updates == 1);
  Move(call.results[1]);
  CheckRuns(call);
  CHECK(history.node_updates == 3 && history.live_graphs == 2);
}

TEST(KeepsAGraphForEachDevice) {
  Call call = Batch();
  for (int device : {0, 1, 0, 1}) {
    call.context.stream = fake_cuda::StreamOn(device);
    CheckRuns(call);
  }
  CHECK(fake_cuda::GetHistory().live_graphs == 4);
}

TEST(RecoversFromAFailureAtAnyStage) {
  Call call = Batch();
  for (auto [plan, subject] : {std::pair{"cuGraphAddKernelNode_v2 2", "kernel 'plain' failed"},
                               {"cuGraphKernelNodeSetAttribute 2", "kernel 'paired' failed"},
                               {"cuGraphInstantiateWithFlags 2", "A batch of Triton kernels"}}) {
    Fail(plan);
    CHECK_CONTAINS(call.Run(ExecuteBatchOnGpu), subject);
    CHECK(fake_cuda::GetHistory().live_graphs == 0);
  }
  Fail("");
  CheckRuns(call);
  Move(call.results[1]);
  Fail("cuGraphExecKernelNodeSetParams_v2 2");
  CHECK_CONTAINS(call.Run(ExecuteBatchOnGpu), "kernel 'paired' failed");
  Fail("");
  CheckRuns(call);
}

TEST(HoldsABoundedNumberOfGraphs) {
  Call call = Batch();
  for (int i = 0; i < 2100; ++i) {
    call.attributes["key"] = "one of many: " + std::to_string(i);
    CheckRuns(call);
  }
  CHECK(fake_cuda::GetHistory().live_graphs < 2 * 2100 - 2048);
}

TEST(RefusesADamagedBatchBeforeAnythingRuns) {
  auto run_with = [](const char* name, fake_ffi::Attribute value) {
    Call call = Batch();
    call.attributes[name] = value;
    std::string error = call.Run(ExecuteBatchOnGpu);
    CHECK(fake_cuda::GetHistory().launches.empty());
    return error;
  };
  CHECK_CONTAINS(run_with("steps", Words{0, 1, 1, 0, 1, 2}), "call 2 is out of range");
  CHECK_CONTAINS(run_with("steps", Words{0, 1, 1, 0, 3}), "buffer 3 is out of range");
  CHECK_CONTAINS(run_with("steps", Words{0, 1, 1, 0}), "buffer is missing");
  CHECK_CONTAINS(run_with("steps", Words{0, 1, 1, 1, 1}), "in the same memory");
  CHECK_CONTAINS(run_with("aliases", Words{0, 1}), "the buffer that it updates in place");
  CHECK_CONTAINS(run_with("calls", Nested({{"0", Nested({})}})), "no attribute 'name'");
}

TEST(GivesTheInterpreterOnlyEachLaunchsOwnBuffers) {
  Call call = Batch();
  std::vector<std::vector<Buffer>> seen;
  SetInterpreter([&](auto digest, auto, const auto&, const auto& buffers) {
    seen.push_back(buffers);
    if (digest == "paired") throw std::runtime_error("IndexError");
  });
  CHECK(call.Run(ExecuteBatchOnHost) == "Triton kernel 'paired' failed: IndexError");
  CHECK(seen.size() == 2 && seen[1] == std::vector<Buffer>{{call.results[0].data(), 16, false},
                                                           {call.results[1].data(), 16, true}});
}

}  // namespace
}  // namespace torch_xla_triton
