#include "csrc/torch/positions.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/graph_task.h>

#include "csrc/torch/storage_notes.h"
#include "csrc/torch/traces.h"

namespace torch_xla_triton::tensors {
namespace {

constexpr size_t kMaxShapes = 4096, kMaxShapesOfStorage = 16, kMaxPositions = 1024;
// With more positions than this in one graph, it is a long loop. Loops over chunks stay below.
constexpr size_t kMaxFixedRows = 128, kMaxFixedSlices = 512;

int64_t this_graph = 0;
PositionMode position_mode = PositionMode::kLearned;

// The positions that slices of one shape have had.
class PositionHistory {
 public:
  bool HasMoved() const { return doubts_ >= 2; }
  bool IsInFirstGraph() const { return first_graph_ == this_graph; }

  // Each later graph with a new position is one doubt. With `is_one_storage` it is two if the graph
  // has not used all the old positions, since those of a model only grow in number.
  void Note(int64_t position, bool is_one_storage) {
    if (std::exchange(last_graph_, this_graph) != this_graph) unused_ = last_uses_.size();
    if (auto found = last_uses_.find(position); found != last_uses_.end()) {
      unused_ -= std::exchange(found->second, this_graph) != this_graph;
      return;
    }
    if (last_uses_.size() < kMaxPositions) last_uses_.emplace(position, this_graph);
    if (!IsInFirstGraph() && std::exchange(last_doubt_, this_graph) != this_graph)
      doubts_ += is_one_storage && unused_ ? 2 : 1;
  }

 private:
  ska::flat_hash_map<int64_t, int64_t> last_uses_;
  int64_t first_graph_ = this_graph, last_graph_ = -1, last_doubt_ = -1;
  size_t unused_ = 0;
  int doubts_ = 0;
};

// What is known of one shape of slice, over all storages.
struct SliceShape {
  bool IsInLongLoop(const SliceUse& slice) {
    if (std::exchange(graph, this_graph) != this_graph) in_graph.clear();
    size_t limit = slice.is_row ? kMaxFixedRows : kMaxFixedSlices;
    if (in_graph.size() <= limit) in_graph.insert(slice.position);
    return in_graph.size() > limit;
  }

  // Of storages that no earlier graph has sliced so, such as a step's activations.
  PositionHistory of_new_storages;
  int64_t graph = -1;
  ska::flat_hash_set<int64_t> in_graph;
  // At its last use outside a backward pass. Its gradients then move too.
  bool last_moved = false;
};

// Never destroyed, since tensors outlive static objects.
auto& slice_shapes = *new std::unordered_map<size_t, SliceShape>;

}  // namespace

struct StoragePositions {
  PositionHistory& Of(size_t shape) {
    for (auto& entry : histories) {
      if (entry.first == shape) return entry.second;
    }
    if (histories.size() == kMaxShapesOfStorage) histories.erase(histories.begin());
    return histories.emplace_back(shape, PositionHistory()).second;
  }

  std::vector<std::pair<size_t, PositionHistory>> histories;
};

namespace {

bool Learn(StoragePositions* positions, const SliceUse& slice, SliceShape& shape) {
  if (shape.of_new_storages.HasMoved()) return true;
  if (position_mode == PositionMode::kLearned && shape.IsInLongLoop(slice)) return true;
  if (positions) {
    PositionHistory& own = positions->Of(slice.shape);
    if (!own.HasMoved()) own.Note(slice.position, /*is_one_storage=*/true);
    if (!own.IsInFirstGraph()) return own.HasMoved();
  }
  shape.of_new_storages.Note(slice.position, /*is_one_storage=*/false);
  return shape.of_new_storages.HasMoved();
}

}  // namespace

const std::shared_ptr<StoragePositions>& PositionsOf(c10::StorageImpl& storage) {
  std::shared_ptr<StoragePositions>& positions = NotesOf(storage).positions;
  if (!positions) positions = std::make_shared<StoragePositions>();
  return positions;
}

bool CanMove(at::ScalarType type) {
  NoteUnrepeatable();
  return position_mode != PositionMode::kFixed && moving_slices.are_possible(type);
}

bool Moves(StoragePositions* positions, const SliceUse& slice) {
  NoteUnrepeatable();
  if (position_mode == PositionMode::kFixed || position_mode == PositionMode::kMoving)
    return CanMove(slice.type);
  if (slice_shapes.size() == kMaxShapes) ForgetPositions();
  SliceShape& shape = slice_shapes[slice.shape];
  bool is_in_backward = torch::autograd::get_current_graph_task_id() != -1;
  bool moves = (is_in_backward && shape.last_moved) || Learn(positions, slice, shape);
  if (!is_in_backward) shape.last_moved = moves;
  return moves && CanMove(slice.type);
}

void NoteGraph() { ++this_graph; }

PositionMode SetPositionMode(PositionMode mode) { return std::exchange(position_mode, mode); }

void ForgetPositions() { slice_shapes.clear(); }

}  // namespace torch_xla_triton::tensors
