// Replaces an import that the official builds of torch and torch_xla have.
#pragma once

#include <c10/util/Exception.h>

#include "csrc/linking/imports.h"

namespace torch_xla_triton::tensors {

template <typename Function>
void ReplaceRequiredImport(const std::string& path, const std::string& name, Function* function) {
  TORCH_CHECK(ReplaceImport(path, name.c_str(), reinterpret_cast<void*>(function)),
              "torch_xla_triton needs the official builds of torch 2.9 and torch_xla 2.9.0, which ",
              path, " is not.");
}

}  // namespace torch_xla_triton::tensors
