// Decides whether a pending graph runs whole or in parts. See Note [Cuts] in runtime/cuts.py.
// All of these need the lock of exclusive.h.
#pragma once

#include "csrc/torch/repetitions.h"
#include "csrc/torch/split.h"

namespace torch_xla_triton::tensors {

// Tells the graphs of pending states apart without walking them. The wiring is not covered.
uint64_t KeyOf(const States& pending);
void NoteCompiled(uint64_t key);
bool WasCompiled(uint64_t key);

// The pending ones, by device.
std::map<torch::lazy::BackendDevice, States> PendingByDevice(const States& states);

// The states are pending, and on one device. Gives false, having run nothing, if their graph is
// better run whole.
bool RunInParts(const States& states, Repeats repeats, const SplitGraph::Run& run);

// The same for a loop that is still being traced. Its last rounds stay pending, since their
// temporary tensors are alive and would make their graphs differ from the rest.
bool RunEarlyRounds(const Timeline& timeline, const States& states, const Repetitions& rounds,
                    const SplitGraph::Run& run);

}  // namespace torch_xla_triton::tensors
