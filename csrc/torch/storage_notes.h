// What we keep about a storage. It hangs on the storage's data pointer, which has no other use.
#pragma once

#include "csrc/torch/addresses.h"
#include "csrc/torch/history.h"

namespace torch_xla_triton::tensors {

struct StorageNotes {
  std::unique_ptr<Addresses> addresses;
  // Its order in memory, unless that is row-major.
  std::weak_ptr<View> layout;
  std::unique_ptr<History> history;
  std::shared_ptr<StoragePositions> positions;
  // Identifies the storage. Unlike its address, this is never used again.
  const int64_t serial = ++count;

  static inline std::atomic<int64_t> count = 0;

  static void Release(void* notes) { delete static_cast<StorageNotes*>(notes); }
};

inline StorageNotes& NotesOf(c10::StorageImpl& storage) {
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (pointer.get_deleter() != StorageNotes::Release)
    pointer = c10::DataPtr(nullptr, new StorageNotes, StorageNotes::Release, pointer.device());
  return *static_cast<StorageNotes*>(pointer.get_context());
}

}  // namespace torch_xla_triton::tensors
