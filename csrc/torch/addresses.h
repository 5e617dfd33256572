// Made-up addresses for XLA tensors. See Note [Addresses] in tensors/addresses.py.
#pragma once

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

// The range of one memory. It is known by its addresses for as long as this lives.
class Addresses {
 public:
  // Neither argument is kept alive.
  Addresses(c10::StorageImpl* storage, const ViewPtr& root, size_t byte_count);
  ~Addresses();

  // All of the memory that has `address`, or an undefined tensor.
  static Tensor MemoryAt(uint64_t address);
  // The bounds of all the addresses that any memory has had.
  static std::pair<uint64_t, uint64_t> Issued();

  uint64_t start() const { return start_; }

 private:
  friend uint64_t StartOf(const Wrapper& wrapper);
  friend uint64_t StartOf(c10::StorageImpl& storage);

  c10::StorageImpl* storage_;
  std::weak_ptr<View> root_;
  size_t byte_count_;
  uint64_t start_;
};

// Where the memory of `wrapper` starts.
uint64_t StartOf(const Wrapper& wrapper);
uint64_t StartOf(c10::StorageImpl& storage);

}  // namespace torch_xla_triton::tensors
