// The values that a storage had before its pending writes, so that those can be undone if their
// graph cannot run. See Note [Failed graphs] in steps/recovery.py.
#pragma once

#include <list>

#include "csrc/torch/lazy_state.h"

namespace torch_xla_triton::tensors {

// It holds no tensor, since a sync would compute that too.
struct Version {
  torch::lazy::Value node;
  torch::lazy::BackendDataPtr buffer;
  // The time from which the storage had it.
  int64_t since;
};

using Versions = c10::SmallVector<Version, 1>;

class History {
 public:
  explicit History(FunctionalStorageImpl* storage);
  ~History();

  // The live storages that have one.
  static std::vector<c10::Storage> Storages();

  // From the oldest to the one before the storage's value.
  Versions earlier;
  int64_t last_write = 0;

 private:
  std::list<FunctionalStorageImpl*>::iterator place_;
};

// Null if the storage has no value yet.
std::shared_ptr<LazyState> BaseStateOf(const c10::Storage& storage);

// For a storage whose value was `before` until now.
void NoteWrite(FunctionalStorageImpl& storage, const Tensor& before);
// Stands in for the storage's own method.
bool ApplyUpdates(FunctionalStorageImpl* storage);

// The earlier versions of the storages whose values are among `states`.
std::vector<const Version*> VersionsBehind(const States& states);
// Ends the history of each storage whose value has been computed.
void ForgetComputedWrites();
// All of this thread's writes before that time have been computed.
int64_t LastSettled();

struct WrittenStorage {
  Tensor base;
  // Each value with its time. The last is the current one.
  std::vector<std::pair<int64_t, Tensor>> versions;
  // Whether the first is a buffer or a fill, and so depends on no other work.
  bool starts_plain;
};

// Ends the histories of this thread's storages.
std::vector<WrittenStorage> TakeWrites();

}  // namespace torch_xla_triton::tensors
