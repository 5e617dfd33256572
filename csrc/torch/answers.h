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

  // These give PyTorch's answers, while no other thread replaces the value.
  int64_t dim_custom() const override;
  int64_t numel_custom() const override;
  c10::SymInt sym_size_custom(int64_t dim) const override;
  c10::Device device_custom() const override;
  c10::Layout layout_impl() const override;

  // These make an alias without the dispatcher, for `tensor.data` and for autograd.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override;
};

// Gives those methods to PyTorch's own class. It has no hook for this, and a subclass is not
// enough: `tensor.data = view` and `t_()` turn a wrapper that PyTorch has made into a view.
void InstallAnswers();

}  // namespace torch_xla_triton::tensors
