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

// The driver's attribute for each field of DeviceInfo::torch_properties.
const std::map<std::string, int> kTorchProperties = {
    {"L2_cache_size", 38},
    {"is_integrated", 18},
    {"is_multi_gpu_board", 84},
    {"max_threads_per_multi_processor", 39},
    {"pci_bus_id", 33},
    {"pci_device_id", 34},
    {"pci_domain_id", 50},
    {"regs_per_multiprocessor", 82},
    {"shared_memory_per_block", 8},
    {"shared_memory_per_multiprocessor", 81},
};

DeviceInfo Describe(int ordinal) {
  int device;
  CUDA_CALL(cuDeviceGet, &device, ordinal);
  char name[256] = {};
  CUDA_CALL(cuDeviceGetName, name, sizeof(name) - 1, device);
  auto get = [device](int attribute) {
    int value;
    CUDA_CALL(cuDeviceGetAttribute, &value, attribute, device);
    return value;
  };
  std::map<std::string, size_t> properties;
  CUDA_CALL(cuDeviceTotalMem, &properties["total_memory"], device);
  for (const auto& [field, attribute] : kTorchProperties) properties[field] = get(attribute);
  return {ordinal,
          name,
          10 * get(kCapabilityMajor) + get(kCapabilityMinor),
          get(kMultiprocessorCount),
          get(kMaxSharedMemoryOptIn),
          get(kMaxRegistersPerBlock),
          get(kClockRate),
          get(kMemoryClockRate),
          get(kMemoryBusWidth),
          properties};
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
