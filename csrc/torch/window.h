// The part of a value that slices and selects in a row pick, taken or written in one go.
#pragma once

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

class Window {
 public:
  // The steps from `first` to `last`, on `source`. The window must not outlive them.
  Window(const View& first, const View& last, const Tensor& source);

  // The value of the last step.
  Tensor Take() const;
  // The source, once the last step has been given another value.
  Tensor Put(const Tensor& changed) const;

  // Notes a use, as those two do, and says whether the position is to be data.
  bool IsMoving() const;
  Tensor PutMoving(const Tensor& changed) const;

 private:
  void Follow(const View& step);
  // The elements from the first to the last in each dimension, with any that the steps skip.
  at::DimVector Spans() const;
  Tensor TakeSpans() const;
  Tensor PutInSpans(const Tensor& spans, const Tensor& changed, size_t dim) const;
  Tensor TakeFixed(const View& step) const;
  Tensor PutFixed(const View& step, const Tensor& changed) const;

  const View &first_, &last_;
  const Tensor& source_;
  // For each of the source's dimensions.
  at::DimVector starts_, counts_, strides_;
  // Those that no select has dropped.
  at::DimVector dims_;
  bool is_of_waiting_piece_ = false;
};

}  // namespace torch_xla_triton::tensors
