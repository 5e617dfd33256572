// Finds the Python loops that traced a pending graph. See Note [Cuts] in runtime/cuts.py.
#pragma once

#include "csrc/torch/timeline.h"

namespace torch_xla_triton::tensors {

// How often a model must be called, with the same weights, for its calls to be cut apart.
struct Repeats {
  // Where no call needs another's products, as in evaluation or gradient accumulation.
  size_t independent;
  // Where each goes on from the last, as in a diffusion sampler.
  size_t chained;
  // Whether long runs of equal rounds are cut too, whatever their weights.
  bool finds_rounds = true;
};

struct Repetitions {
  // They cover the timeline, in order.
  std::vector<Timeline::Range> ranges;
  // Whether they are calls of a model.
  bool are_calls = false;
};

Repetitions FindRepetitions(const Timeline& timeline, Repeats repeats);

}  // namespace torch_xla_triton::tensors
