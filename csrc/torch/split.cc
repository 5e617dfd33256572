#include "csrc/torch/split.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/lazy/core/ir_builder.h>

#include "csrc/torch/pending.h"
#include "csrc/torch/post_order.h"
#include "csrc/torch/storage_notes.h"

namespace torch_xla_triton::tensors {
namespace {

// Never destroyed, since tensors outlive static objects.
auto& unused_spares = *new std::vector<Tensor>;

Tensor NewSpare() {
  Bare bare;
  Tensor value = at::empty({}, at::TensorOptions(c10::kXLA).dtype(at::kFloat));
  LazyState& state = *LazyStateOf(value);
  TORCH_CHECK(WholeState(state).alias_id == state.unique_id,
              "torch_xla_triton needs PyPI's build of torch_xla.");
  Unlist(state);
  return value;
}

// Otherwise a part's hash would still tell of the parts before it.
void RehashAll(const States& states) {
  PostOrder order;
  for (const auto& state : states) {
    if (state->ir_value) order.Add(state->ir_value.node);
  }
  for (const Node* node : order.nodes) {
    if (!IsLeaf(*node)) Rehash(*node);
  }
}

// The versions of a storage, up to the last that had `value`. Empty if none had.
c10::ArrayRef<Version> VersionsUpTo(const c10::Storage& storage, const torch::lazy::Output& value) {
  const auto& history = NotesOf(*storage.unsafeGetStorageImpl()).history;
  for (size_t count = history ? history->earlier.size() : 0; count; --count) {
    const torch::lazy::Value& node = history->earlier[count - 1].node;
    if (node.node.get() == value.node && node.index == value.index)
      return {history->earlier.data(), count};
  }
  return {};
}

// As after a sync at that time, the writes before that value can no longer be undone.
void StartHistoryAt(const c10::Storage& storage, const torch::lazy::Output& value,
                    const torch::lazy::BackendDataPtr& buffer) {
  size_t count = VersionsUpTo(storage, value).size();
  if (!count) return;
  Versions& versions = NotesOf(*storage.unsafeGetStorageImpl()).history->earlier;
  versions[count - 1].node = {};
  versions[count - 1].buffer = buffer;
  versions.erase(versions.begin(), versions.begin() + count - 1);
}

}  // namespace

Spares::~Spares() {
  for (Tensor& value : values) {
    LazyState& state = *LazyStateOf(value);
    state.ir_value = {};
    state.handle = nullptr;
    WholeState(state).sharding = nullptr;
    unused_spares.push_back(std::move(value));
  }
}

std::shared_ptr<LazyState> Spares::Add(torch::lazy::Value node,
                                       const torch::lazy::BackendDevice& device) {
  if (unused_spares.empty()) unused_spares.push_back(NewSpare());
  std::shared_ptr<LazyState> state = LazyStateOf(values.emplace_back(unused_spares.back()));
  unused_spares.pop_back();
  const_cast<torch::lazy::BackendDevice&>(state->device) = device;
  state->ir_value = std::move(node);
  ++state->generation;
  WholeState(*state).alias_id = state->unique_id;
  return state;
}

SplitGraph::SplitGraph(const Timeline& timeline, const States& roots, const Parts& parts)
    : timeline_(timeline), roots_(roots), parts_(parts), results_(parts.varies.size() + 1) {
  AddRoots();
  AddVersions();
  AddUses();
}

SplitGraph::Result& SplitGraph::ResultAt(Timeline::Place place, const torch::lazy::Value& value) {
  Result& result = results_[parts_.part_of[place]][{place, value.index}];
  result.value = value;
  return result;
}

void SplitGraph::AddRoots() {
  for (size_t i = 0; i < roots_.size(); ++i) {
    Timeline::Place place = timeline_.root_places[i];
    bool is_constant = place == Timeline::kLeaf;
    (is_constant ? constants_ : ResultAt(place, roots_[i]->ir_value).states).push_back(roots_[i]);
  }
}

// A version would keep its part's nodes alive, and so all their inputs. Each storage's last version
// in a part gets a buffer instead, and the earlier ones are dropped.
void SplitGraph::AddVersions() {
  ska::flat_hash_map<const Node*, Timeline::Place> places;
  for (const Timeline::Entry& entry : timeline_.entries) places.emplace(entry.node, places.size());
  for (const c10::Storage& storage : History::Storages()) {
    auto state = BaseStateOf(storage);
    auto own = state ? places.find(state->ir_value.node.get()) : places.end();
    if (own == places.end()) continue;
    uint32_t later_part = parts_.part_of[own->second];
    const Versions& versions = NotesOf(*storage.unsafeGetStorageImpl()).history->earlier;
    for (auto version = versions.rbegin(); version != versions.rend(); ++version) {
      auto found = places.find(version->node.node.get());
      if (found == places.end() || parts_.part_of[found->second] >= later_part) continue;
      later_part = parts_.part_of[found->second];
      ResultAt(found->second, version->node).storages.push_back(storage);
    }
  }
}

// A view is not kept between parts. Each part that needs it derives it again, unless it varies.
void SplitGraph::AddUses() {
  const auto& part_of = parts_.part_of;
  auto varies = [&](uint32_t part) { return part < parts_.varies.size() && parts_.varies[part]; };
  auto is_repeated = [&](Timeline::Place place) {
    const Node& node = *timeline_.entries[place].node;
    uint32_t part = part_of[place];
    if (!IsView(node) && !IsViewOfLeaf(node)) return false;
    return !varies(part) && !results_[part].count({place, 0});
  };
  std::vector<uint32_t> last_part = part_of;
  for (Timeline::Place place = timeline_.whole().end; place--;) {
    const Timeline::Entry& entry = timeline_.entries[place];
    for (size_t i = 0; i < entry.operands.size(); ++i) {
      Timeline::Place source = entry.operands[i];
      if (source == Timeline::kLeaf || part_of[source] == last_part[place]) continue;
      if (is_repeated(source)) {
        last_part[source] = std::max(last_part[source], last_part[place]);
      } else {
        Result& result = ResultAt(source, ValueAt(*entry.node, i));
        result.uses.emplace_back(entry.node, i);
        result.needs_buffer |= !varies(part_of[place]);
      }
    }
  }
}

void SplitGraph::RunParts(const Run& run) {
  States later;
  for (const auto& [place, result] : results_.back())
    later.insert(later.end(), result.states.begin(), result.states.end());
  // A constant joins a part that is new anyway, if there is one.
  const auto& varies = parts_.varies;
  size_t with_constants = std::find(varies.begin(), varies.end(), true) - varies.begin();
  if (with_constants == varies.size() && later.empty()) --with_constants;
  for (const auto& constant : constants_) {
    Results& results = results_[with_constants];
    Result& result = results[{Timeline::kLeaf, results.size()}];
    result.value = constant->ir_value;
    result.states = {constant};
  }
  results_.pop_back();
  for (size_t part = 0; part < varies.size(); ++part)
    RunPart(std::move(results_[part]), varies[part], run);
  RehashAll(later);
}

void SplitGraph::Trim(States states, const Run& run) {
  auto is_whole = [](const auto& state) { return !IsPending(*state); };
  states.erase(std::remove_if(states.begin(), states.end(), is_whole), states.end());
  if (!states.empty()) run(std::move(states), {}, kTrimming);
}

void SplitGraph::RunPart(Results results, bool varies, const Run& run) {
  Spares spares;
  States states, whole;
  EndingHolders ending;
  std::vector<torch::lazy::Output> values;
  for (auto& [place, result] : results) {
    // A reference from here would count as a reader of all the part's inputs.
    const torch::lazy::Value value = std::move(result.value);
    values.emplace_back(value.node.get(), value.index);
    if (result.states.empty()) {
      result.states = {spares.Add(value, roots_[0]->device)};
      // So it may reuse the buffer that the storage had.
      if (auto state = result.storages.empty() ? nullptr : BaseStateOf(result.storages[0]))
        WholeState(*result.states[0]).alias_id = WholeState(*state).alias_id;
    }
    states.insert(states.end(), result.states.begin(), result.states.end());
    if (result.needs_buffer || !result.storages.empty())
      whole.insert(whole.end(), result.states.begin(), result.states.end());
    for (const c10::Storage& storage : result.storages) {
      for (const Version& version : VersionsUpTo(storage, values.back()))
        ending.versions.push_back(&version);
    }
    for (auto [user, operand] : result.uses) ending.operands.push_back(&user->operands_[operand]);
  }
  if (states.empty()) return;
  RehashAll(states);
  run(std::move(states), std::move(ending), varies ? kVarying : kStable);
  Trim(std::move(whole), run);

  auto value = values.begin();
  for (auto& [place, result] : results) {
    const torch::lazy::BackendDataPtr& buffer = result.states[0]->handle;
    int64_t owner = -1;
    for (const c10::Storage& storage : result.storages) {
      StartHistoryAt(storage, *value, buffer);
      if (auto state = BaseStateOf(storage)) owner = WholeState(*state).alias_id;
    }
    ++value;
    if (result.uses.empty()) continue;
    torch::lazy::NodePtr input = result.states[0]->ir_value.node;
    TORCH_INTERNAL_ASSERT(buffer || input);
    if (buffer) {
      buffer->SetInfo(std::make_shared<Executor::DeviceDataInfo>(owner, /*read_only=*/false));
      input = torch::lazy::getIrBuilder()->MakeDeviceData(buffer);
    }
    for (auto [user, operand] : result.uses) {
      user->operands_as_outputs_[operand] = torch::lazy::Output(input.get(), 0);
      user->operands_[operand] = input;
    }
  }
}

}  // namespace torch_xla_triton::tensors
