#include "csrc/torch/history.h"

#include <ATen/ops/empty.h>
#include <c10/util/flat_hash_map.h>

#include <mutex>

#include "csrc/torch/exclusive.h"
#include "csrc/torch/pending.h"
#include "csrc/torch/storage_notes.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

// This many of a storage's writes can always be undone.
constexpr size_t kKeptVersions = 64;

// Never destroyed, since tensors outlive static objects.
std::mutex& written_mutex = *new std::mutex;
std::list<FunctionalStorageImpl*>& written = *new std::list<FunctionalStorageImpl*>;
thread_local int64_t last_settled = 0;

FunctionalStorageImpl& Functional(const c10::Storage& storage) {
  return *static_cast<FunctionalStorageImpl*>(storage.unsafeGetStorageImpl());
}

// A buffer or a number, perhaps repeated.
bool IsBufferOrFill(const Node* node) {
  while (node && node->op().op == at::aten::expand) node = node->operands_[0].get();
  return !node || node->operands_.empty();
}

// A version that the pending graph uses costs nothing. One that was overwritten unread keeps its
// own inputs alive, so an old one of those ends the history.
void Trim(Versions& versions) {
  if (versions.size() <= kKeptVersions) return;
  auto unread = std::find_if(versions.rbegin() + kKeptVersions, versions.rend(),
                             [](const Version& each) { return each.node.node.use_count() == 1; });
  versions.erase(versions.begin(), unread.base());
}

Tensor ValueFrom(const Version& version, const Tensor& like) {
  Bare bare;
  Tensor value = at::empty(like.sizes(), like.options());
  LazyState& state = *LazyStateOf(value);
  state.ir_value = version.node;
  state.handle = version.buffer;
  return value;
}

}  // namespace

History::History(FunctionalStorageImpl* storage) {
  std::lock_guard lock(written_mutex);
  place_ = written.insert(written.end(), storage);
}

History::~History() {
  std::lock_guard lock(written_mutex);
  written.erase(place_);
}

std::vector<c10::Storage> History::Storages() {
  std::vector<c10::Storage> alive;
  std::lock_guard lock(written_mutex);
  alive.reserve(written.size());
  for (c10::StorageImpl* storage : written) {
    if (auto held = Revive(storage)) alive.emplace_back(std::move(held));
  }
  return alive;
}

std::shared_ptr<LazyState> BaseStateOf(const c10::Storage& storage) {
  return LazyStateOf(Functional(storage).base_);
}

void NoteWrite(FunctionalStorageImpl& storage, const Tensor& before) {
  auto earlier = LazyStateOf(before), now = LazyStateOf(storage.base_);
  if (!earlier || !now || earlier == now) return;
  std::unique_ptr<History>& history = NotesOf(storage).history;
  // A fill or an upload is never undone, so that it frees the old buffer at once.
  bool is_final = IsBufferOrFill(now->ir_value.node.get()) ||
                  !(earlier->ir_value || earlier->handle) ||
                  before.sizes() != storage.base_.sizes();
  if (is_final) return history.reset();
  if (!history) history = std::make_unique<History>(&storage);
  if (history->earlier.size() % kKeptVersions == 0) Trim(history->earlier);
  int64_t since = history->earlier.empty() ? earlier->unique_id : history->last_write;
  history->earlier.push_back({earlier->ir_value, earlier->handle, since});
  history->last_write = Now();
}

bool ApplyUpdates(FunctionalStorageImpl* storage) {
  if (storage->updates_.empty() || !IsRealXla(storage->base_)) return storage->apply_updates();
  Exclusive exclusive;
  Tensor before = storage->base_;
  // PyTorch offers the old buffer only to the tensor that was written, which may be a mere view.
  bool is_through_view =
      std::any_of(storage->updates_.begin(), storage->updates_.end(), [](const auto& update) {
        const auto* view = update.view_metas.empty()
                               ? nullptr
                               : dynamic_cast<const View*>(update.view_metas[0].get());
        return view && view->kind != View::kLayout;
      });
  storage->apply_updates();
  if (is_through_view) ReuseBuffer(before, storage->base_);
  NoteWrite(*storage, before);
  return true;
}

std::vector<const Version*> VersionsBehind(const States& states) {
  ska::flat_hash_set<const LazyState*> is_given(2 * states.size());
  for (const auto& state : states) is_given.insert(state.get());
  std::vector<const Version*> versions;
  for (const c10::Storage& storage : History::Storages()) {
    if (!is_given.count(BaseStateOf(storage).get())) continue;
    for (const Version& version : NotesOf(Functional(storage)).history->earlier)
      versions.push_back(&version);
  }
  return versions;
}

void ForgetComputedWrites() {
  bool is_settled = true;
  for (const c10::Storage& storage : History::Storages()) {
    auto state = BaseStateOf(storage);
    // One that is set aside and still has a history is the start of a padded buffer.
    if (!state || !IsPending(*state) || IsSetAside(*state)) {
      NotesOf(Functional(storage)).history.reset();
    } else if (IsSyncedHere(*state)) {
      is_settled = false;
    }
  }
  if (is_settled) last_settled = Now() + 1;
}

int64_t LastSettled() { return last_settled; }

std::vector<WrittenStorage> TakeWrites() {
  std::vector<WrittenStorage> writes;
  for (const c10::Storage& storage : History::Storages()) {
    const Tensor& current = Functional(storage).base_;
    auto state = LazyStateOf(current);
    if (!state || !IsSyncedHere(*state)) continue;
    std::unique_ptr<History> history = std::move(NotesOf(Functional(storage)).history);
    WrittenStorage& write = writes.emplace_back();
    write.base = MemoryOf(storage, nullptr);
    write.starts_plain = IsBufferOrFill(history->earlier.front().node.node.get());
    for (const Version& version : history->earlier)
      write.versions.emplace_back(version.since, ValueFrom(version, current));
    write.versions.emplace_back(history->last_write, current);
  }
  return writes;
}

}  // namespace torch_xla_triton::tensors
