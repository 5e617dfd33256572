// CUDA's rules of autocast, for XLA tensors. dispatch/autocast.py has the lists.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

// From ATen/autocast_mode.h, which includes every operator's header.
namespace at::autocast {
at::ScalarType get_autocast_dtype(at::DeviceType device_type);
Tensor cached_cast(at::ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
}  // namespace at::autocast

namespace torch_xla_triton::tensors {

enum class Cast {
  kNothing,
  kToLowerPrecision,
  kToFloat32,
  // Unless the caller asks for a dtype.
  kToFloat32ByDefault,
  kToWidest,
};
// Under autocast, casts an operator's arguments, and runs it with autocast off.
void CastUnderAutocast(const std::string& name, Cast cast);

}  // namespace torch_xla_triton::tensors
