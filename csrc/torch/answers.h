// Makes an XLA tensor answer questions about its layout as a CUDA tensor would.
#pragma once

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

// PyTorch's wrapper asks its value, which is always dense. This one asks its view, if it has one.
// It adds no fields, so that its methods can serve any wrapper.
struct Answering : Wrapper {
  using Wrapper::Wrapper;

  at::IntArrayRef sizes_custom() const override;
  c10::SymIntArrayRef sym_sizes_custom() const override;
  at::IntArrayRef strides_custom() const override;
  c10::SymIntArrayRef sym_strides_custom() const override;
  int64_t storage_offset_custom() const override;
  c10::SymInt sym_storage_offset_custom() const override;
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override;
  bool is_strides_like_custom(at::MemoryFormat format) const override;
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override;
};

// Gives those methods to PyTorch's own class. It has no hook for this, and a subclass is not
// enough: `tensor.data = view` and `t_()` turn a wrapper that PyTorch has made into a view.
void InstallAnswers();

}  // namespace torch_xla_triton::tensors
