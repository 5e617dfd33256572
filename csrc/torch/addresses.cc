#include "csrc/torch/addresses.h"

#include <map>
#include <mutex>

#include "csrc/torch/storage_notes.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// That of CUDA's caching allocator.
constexpr uint64_t kAlignment = 512;
// So that an address which is somewhat outside its memory belongs to no other.
constexpr uint64_t kGap = 1 << 20;
// No mapped address has bit 62, so code that reads through one faults at once. The other bits keep
// addresses apart from what else a table may hold, such as the bits of 2.0.
constexpr uint64_t kFirstAddress = uint64_t{0x4A5A} << 48;

// Never destroyed, since tensors outlive static objects.
std::mutex& mutex = *new std::mutex;
std::map<uint64_t, Addresses*>& ranges = *new std::map<uint64_t, Addresses*>;
uint64_t next_start = kFirstAddress + kGap;

Addresses& OwnedBy(c10::StorageImpl& storage) {
  std::unique_ptr<Addresses>& addresses = NotesOf(storage).addresses;
  if (!addresses) addresses = std::make_unique<Addresses>(&storage, nullptr, storage.nbytes());
  return *addresses;
}

}  // namespace

Addresses::Addresses(c10::StorageImpl* storage, const ViewPtr& root, size_t byte_count)
    : storage_(storage), root_(root), byte_count_(byte_count) {
  std::lock_guard lock(mutex);
  start_ = next_start;
  next_start += byte_count / kAlignment * kAlignment + kGap;
  ranges[start_] = this;
}

Addresses::~Addresses() {
  std::lock_guard lock(mutex);
  ranges.erase(start_);
}

Tensor Addresses::MemoryAt(uint64_t address) {
  c10::Storage storage;
  ViewPtr root;
  {
    std::lock_guard lock(mutex);
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return {};
    const Addresses& range = *std::prev(after)->second;
    if (address > range.start_ + range.byte_count_) return {};
    storage = c10::Storage(Revive(range.storage_));
    root = range.root_.lock();
  }
  return storage ? MemoryOf(storage, std::move(root)) : Tensor();
}

std::pair<uint64_t, uint64_t> Addresses::Issued() {
  std::lock_guard lock(mutex);
  return {kFirstAddress, next_start};
}

uint64_t StartOf(c10::StorageImpl& storage) {
  Addresses& addresses = OwnedBy(storage);
  std::lock_guard lock(mutex);
  if (addresses.root_.expired()) addresses.root_ = NotesOf(storage).layout;
  return addresses.start();
}

uint64_t StartOf(const Wrapper& wrapper) {
  // A write through the address will make it stale, and its old value must then be dropped.
  NoteAliases(wrapper, const_cast<Wrapper&>(wrapper));
  ViewPtr root = RootOf(wrapper);
  if (IsLikeBase(root.get())) {
    Addresses& addresses = OwnedBy(StorageOf(wrapper));
    std::lock_guard lock(mutex);
    addresses.root_ = root;
    return addresses.start();
  }
  if (!root->addresses) {
    root->addresses =
        std::make_unique<Addresses>(&StorageOf(wrapper), root, root->geometry.nbytes());
  }
  return root->addresses->start();
}

}  // namespace torch_xla_triton::tensors
