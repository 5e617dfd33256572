// What the driver says about this machine's GPUs. Asking creates no context and takes no memory.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace torch_xla_triton::cuda {

struct DeviceInfo {
  int ordinal;
  std::string name;
  int capability;  // 90 for 9.0
  int multiprocessors;
  int max_shared_bytes;
  int max_registers;
  int clock_khz;
  int memory_clock_khz;
  int memory_bus_bits;
  // The other fields of torch.cuda.get_device_properties, by their names there.
  std::map<std::string, size_t> torch_properties;
};

// 13000 for CUDA 13.0, and 0 where no driver is installed.
int DriverVersion();

// Empty where there is no driver or no visible GPU. Throws if the driver is there but broken.
std::vector<DeviceInfo> ListDevices();

}  // namespace torch_xla_triton::cuda
