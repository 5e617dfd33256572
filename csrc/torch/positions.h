// Tells the slices whose positions move from those that stay. See Note [Positions] in
// tensors/positions.py. All of it needs the lock of exclusive.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace torch_xla_triton::tensors {

// Where one storage has been sliced.
struct StoragePositions;
const std::shared_ptr<StoragePositions>& PositionsOf(c10::StorageImpl& storage);

// One use of a part of a value.
struct SliceUse {
  // Equal for slices that differ only in their positions.
  size_t shape;
  int64_t position;
  at::ScalarType type;
  // Whether it has one index in some dimension, as each round of a loop over time takes.
  bool is_row;
};

// Notes the use, and says whether its position should be data. `positions` is null for a value
// that has no storage.
bool Moves(StoragePositions* positions, const SliceUse& slice);
// Whether a position in a value of that type can be data at all.
bool CanMove(at::ScalarType type);
// A graph is about to start, so later uses belong to another.
void NoteGraph();

enum class PositionMode {
  kLearned,
  // The same, but the graph will not be split, so a long loop gains nothing from moving.
  kOneGraph,
  kFixed,
  kMoving,
};
// Gives the mode before.
PositionMode SetPositionMode(PositionMode mode);
void ForgetPositions();

// tensors/positions.py describes these.
struct MovingSlices {
  using Numbers = std::vector<int64_t>;
  std::function<bool(at::ScalarType)> are_possible;
  std::function<at::Tensor(const at::Tensor&, Numbers, Numbers)> take;
  std::function<at::Tensor(const at::Tensor&, Numbers, const at::Tensor&)> put;
};
// Never destroyed, since it holds Python functions.
inline MovingSlices& moving_slices = *new MovingSlices;

}  // namespace torch_xla_triton::tensors
