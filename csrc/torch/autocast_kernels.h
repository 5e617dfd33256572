// CUDA's rules of autocast, for XLA tensors. dispatch/autocast.py has the lists.
#pragma once

#include <string>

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
