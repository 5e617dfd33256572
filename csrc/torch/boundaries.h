// Runs pending work that the program does not ask for: a training step once the next begins, and a
// loop that has grown long. See Note [Step boundaries] in steps/boundaries.py.
// All of these need the lock of exclusive.h.
#pragma once

#include <functional>

#include "csrc/torch/repetitions.h"

namespace torch_xla_triton::tensors {

struct BoundaryOptions {
  // Whether a graph may run now.
  std::function<bool()> may_run;
  // Called when a loop goes round after a backward pass, whether or not that ends a step.
  std::function<void()> on_next_round;
};
void InstallBoundaries(BoundaryOptions options);

// To be called just before an operator is traced. It does nothing inside another one, or while
// anything else holds the lock.
void BeforeOperator();

// Around a backward pass from `loss`.
void BeforeBackward();
void AfterBackward(const Tensor& loss);
// An optimizer has taken a step.
void NoteUpdate();
void NoteUpload(size_t bytes);
// A graph of that many nodes is about to run.
void NoteGraphSize(size_t nodes);
// All of this thread's pending work is about to run.
void NoteAllRun();

// Whether computing `node` computes a pending backward pass, or the forward pass before it.
bool IsOfOpenStep(const Node& node);

enum class Occasion { kSync, kRead, kEndOfStep };
// Which loops are cut in a graph that runs for that reason. It also ends a loop under way.
Repeats RepeatsFor(Occasion occasion);

}  // namespace torch_xla_triton::tensors
