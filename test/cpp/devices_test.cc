#include "csrc/cuda/devices.h"

#include <cstdlib>

#include "test/cpp/fake_cuda.h"
#include "test/cpp/testing.h"

namespace torch_xla_triton::cuda {
namespace {

fake_cuda::History& UseDriver(const char* variable, const char* value) {
  fake_cuda::History& history = fake_cuda::Reset();
  setenv(variable, value, 1);
  return history;
}

TEST(DescribesEachGpuWithoutAContext) {
  fake_cuda::History& history = UseDriver("FAKE_CUDA_GPUS", "90 86");
  std::vector<DeviceInfo> gpus = ListDevices();
  CHECK(gpus.size() == 2 && gpus[0].capability == 90);
  const DeviceInfo& gpu = gpus[1];
  CHECK(gpu.torch_properties.at("total_memory") == size_t(80) << 30);
  CHECK(gpu.torch_properties.at("L2_cache_size") == 50 << 20);
  CHECK(gpu.ordinal == 1 && gpu.name == "Fake GPU 1" && gpu.capability == 86);
  CHECK(gpu.multiprocessors == 132 && gpu.max_shared_bytes == 232448 && gpu.max_registers == 65536);
  CHECK(gpu.clock_khz == 1980000 && gpu.memory_clock_khz == 2619000 && gpu.memory_bus_bits == 5120);
  CHECK(history.contexts_retained == 0);
}

TEST(FindsADriverThatSeesNoGpu) {
  UseDriver("FAKE_CUDA_GPUS", "");
  CHECK(DriverVersion() == 13000 && ListDevices().empty());
}

TEST(TakesTheToolkitsStubForNoDriver) {
  UseDriver("FAKE_CUDA_FAILURE", "cuDriverGetVersion 34");
  CHECK(DriverVersion() == 0 && ListDevices().empty());
}

TEST(ReportsABrokenDriver) {
  UseDriver("FAKE_CUDA_FAILURE", "cuInit 999");
  CHECK_THROWS("cuInit failed with CUDA_ERROR_UNKNOWN: unknown error", ListDevices());
}

TEST(ReportsAnErrorThatTheDriverCannotName) {
  UseDriver("FAKE_CUDA_FAILURE", "cuDeviceGetCount 12345");
  CHECK_THROWS("cuDeviceGetCount failed with CUDA error 12345", ListDevices());
}

}  // namespace
}  // namespace torch_xla_triton::cuda
