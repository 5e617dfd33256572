#include "csrc/cuda/devices.h"

#include "csrc/cuda/driver.h"

namespace torch_xla_triton::cuda {
namespace {

constexpr Result kStubLibrary = 34;
constexpr Result kNoDevice = 100;

enum DeviceAttribute {
  kMaxRegistersPerBlock = 12,
  kClockRate = 13,
  kMultiprocessorCount = 16,
  kMemoryClockRate = 36,
  kMemoryBusWidth = 37,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kMaxSharedMemoryOptIn = 97,
};

DeviceInfo Describe(int ordinal) {
  int device;
  CUDA_CALL(cuDeviceGet, &device, ordinal);
  char name[256] = {};
  CUDA_CALL(cuDeviceGetName, name, sizeof(name) - 1, device);
  auto get = [device](DeviceAttribute attribute) {
    int value;
    CUDA_CALL(cuDeviceGetAttribute, &value, attribute, device);
    return value;
  };
  return {ordinal,
          name,
          10 * get(kCapabilityMajor) + get(kCapabilityMinor),
          get(kMultiprocessorCount),
          get(kMaxSharedMemoryOptIn),
          get(kMaxRegistersPerBlock),
          get(kClockRate),
          get(kMemoryClockRate),
          get(kMemoryBusWidth)};
}

}  // namespace

int DriverVersion() {
  try {
    int version = 0;
    Result result = GetDriver().cuDriverGetVersion(&version);
    if (result == kStubLibrary) return 0;
    Check(result, "cuDriverGetVersion");
    return version;
  } catch (const DriverNotInstalled&) {
    return 0;
  }
}

std::vector<DeviceInfo> ListDevices() {
  if (DriverVersion() == 0) return {};
  Result result = GetDriver().cuInit(0);
  if (result == kNoDevice || result == kStubLibrary) return {};
  Check(result, "cuInit");
  int count;
  CUDA_CALL(cuDeviceGetCount, &count);
  std::vector<DeviceInfo> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) devices.push_back(Describe(ordinal));
  return devices;
}

}  // namespace torch_xla_triton::cuda
