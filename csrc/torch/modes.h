// PyTorch's global settings, as far as they change what an operator computes. See Note [Modes] in
// xla/modes.py.
#pragma once

#include <torch/csrc/lazy/core/ir.h>

#include <optional>
#include <string>
#include <vector>

#include "csrc/torch/calls.h"

namespace torch_xla_triton::tensors {

// Equal for equal settings.
uint64_t OperatorModes();

bool ProductsMayUseTf32();
bool ConvolutionsMayUseTf32();
// Decides both of those, each until PyTorch's own setting for it changes.
void OverrideTf32(bool is_allowed);

// Sends an operator's calls on XLA to `function`, while the settings ask for another precision than
// its instructions get by default. Its second argument has the dtype that counts.
void DivertProduct(const std::string& name, pybind11::object function);
void DivertConvolution(const std::string& name, pybind11::object function);

// Whether `torch.empty` and its relatives must give NaNs, or the largest integer.
bool MustFillNewMemory();

// Whether what is traced is meant for other runtimes, which lack our kernels.
bool MustBePortable();
// Gives the earlier setting.
bool SetPortable(bool wanted);

// What must repeat to the bit.
enum class Determinism { kNothing, kConvolutions, kEverything };
// From then on, each lazy node remembers what was asked for when it was traced. `path` is
// torch_xla's extension.
void MarkDeterministicNodes(const std::string& path);
// The same for a node that torch_xla's constructor has not made.
void MarkDeterminism(torch::lazy::Node& node);
// The most that any of a graph's nodes asks for. It is kept for `DeterminismOfLastGraph`.
Determinism NoteDeterminism(const std::vector<const torch::lazy::Node*>& nodes);
// torch_xla hashes a graph and then compiles it, one graph at a time.
Determinism DeterminismOfLastGraph();

}  // namespace torch_xla_triton::tensors
