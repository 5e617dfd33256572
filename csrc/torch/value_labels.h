// Ties a formula to what a bare value holds now. See Note [Known values] in
// known_values.h.
//
// torch_xla's own functions, such as its collectives, change a value in place without the
// dispatcher. So a label holds only while the value has the same lazy node or buffer.
#pragma once

#include <functional>
#include <memory>

#include "csrc/torch/view.h"

namespace torch_xla_triton::tensors {

struct Formula;

void LabelValue(const Tensor& value, std::shared_ptr<const Formula> formula);
// Null if the value has no label that still holds.
std::shared_ptr<const Formula> FormulaOf(const Tensor& value);

// Runs a graph, which trades nodes for buffers of the same contents. Their labels keep holding.
void KeepLabelsAcross(const std::function<void()>& sync);

}  // namespace torch_xla_triton::tensors
